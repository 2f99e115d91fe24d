"""Whom a lock needs, and whom it doesn't."""

import pytest
from support.launch import PYTEST, YIELDING, assert_finished, assert_passed, run_program, run_python, spmd_tests

TWO_HOSTS = {"two_hosts": (), "OSC_RDMA_TRANSPORTS": "^mpi", **YIELDING}


@pytest.mark.parametrize("transports", ["", "fifo", "tcp", "strict"])
def test_a_lock_needs_no_rank_but_its_target(transports):
    assert_finished(run_program("lock_bystanders", 4, OSC_RDMA_TRANSPORTS=transports))


def test_a_lock_on_another_host_needs_no_other_rank_of_that_host():
    assert_finished(run_program("lock_bystanders", 4, **TWO_HOSTS))


def test_a_waiter_that_is_stopped_keeps_nobody_from_a_free_lock():
    assert_finished(run_program("stopped_waiter", 2))


def test_lock_all_goes_to_one_rank_of_each_other_host():
    outcome = run_program("lock_all_reach", 4, **TWO_HOSTS)
    assert_finished(outcome)
    assert sorted(outcome.reports("reached:")) == ["0 to [2]", "1 to [3]", "2 to [0]", "3 to [1]"]


def test_the_queues_work_over_two_hosts():
    tests = *spmd_tests("win_lock_queues"), "-k", "not dynamic and not create"
    assert_passed(run_python(4, *PYTEST, *tests, **TWO_HOSTS))
