"""Whom a lock needs, and whom it doesn't."""

import sys

import pytest
from support.launch import PROGRAMS, TESTS, assert_finished, run, run_program


def run_on_two_hosts(*arguments):
    """With two ranks on each."""
    yielding = {"OMPI_MCA_mpi_yield_when_idle": "1", "I_MPI_THREAD_YIELD": "1"}
    script = TESTS.parent / "tools" / "two-hosts"
    outcome = run([script, 2, sys.executable, *arguments], OSC_RDMA_TRANSPORTS="^mpi", **yielding)
    if outcome.status == 77:
        pytest.skip(outcome.output.strip())
    return outcome


@pytest.mark.parametrize("transports", ["", "fifo", "tcp", "strict"])
def test_a_lock_needs_no_rank_but_its_target(transports):
    assert_finished(run_program("lock_bystanders", 4, OSC_RDMA_TRANSPORTS=transports))


def test_a_lock_on_another_host_needs_no_other_rank_of_that_host():
    assert_finished(run_on_two_hosts("-m", "mpi4py", PROGRAMS / "lock_bystanders.py"))


def test_a_waiter_that_is_stopped_keeps_nobody_from_a_free_lock():
    assert_finished(run_program("stopped_waiter", 2))


def test_lock_all_goes_to_one_rank_of_each_other_host():
    outcome = run_on_two_hosts("-m", "mpi4py", PROGRAMS / "lock_all_reach.py")
    assert_finished(outcome)
    assert sorted(outcome.reports("reached:")) == ["0 to [2]", "1 to [3]", "2 to [0]", "3 to [1]"]


def test_the_queues_work_over_two_hosts():
    options = ("--with-mpi", "-q", "-p", "no:cacheprovider", "-k", "not dynamic and not create")
    outcome = run_on_two_hosts("-m", "pytest", *options, TESTS / "spmd" / "test_win_lock_queues.py")
    assert outcome.status == 0
    assert "passed" in outcome.output
