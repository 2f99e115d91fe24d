"""Whom a lock needs, and whom it doesn't."""

import pytest
from support.launch import PYTEST, YIELDING, assert_finished, assert_passed, run_program, run_python, spmd_tests

TWO_HOSTS = {"two_hosts": (), "OSC_RDMA_TRANSPORTS": "^mpi", **YIELDING}
by_messages = pytest.mark.parametrize("transport", ["fifo", "tcp", "ofi"])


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


@by_messages
def test_the_queues_work_where_the_target_contends_for_its_origins(transport):
    slow = "dynamic or create or signs or counts or shared-exclusive-all"  # of which two hosts run the last three
    tests = *spmd_tests("win_lock_queues"), "-k", f"not ({slow})"
    assert_passed(run_python(3, *PYTEST, *tests, OSC_RDMA_TRANSPORTS=transport, **YIELDING))


@by_messages
def test_a_grant_survives_interrupts_and_a_link_that_is_full(transport):
    assert_finished(run_program("troubled_grants", 3, OSC_RDMA_TRANSPORTS=transport, **YIELDING))


def test_the_unlock_of_a_neighbour_reaches_a_remote_waiter_while_the_target_computes():
    assert_finished(run_program("grant_while_computing", 3, OSC_RDMA_TRANSPORTS="^mpi", **YIELDING))
