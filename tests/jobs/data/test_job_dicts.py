"""Dicts, task pools and batches: on many ranks, short of memory, interrupted, and with ranks that end."""

import os

import pytest
from support.launch import PYTEST, assert_finished, assert_passed, run_program, run_python, spmd_tests

ONE_HOST_OR_TWO = pytest.mark.parametrize("two_hosts", [None, ()], ids=["one-host", "two-hosts"])
HIDE_ANY_DEATH = ("sh", "-c", '"$@"; status=$?; [ $status -gt 128 ] && sleep 20; exit $status', "sh")


@pytest.mark.parametrize(("ranks", "transports", "two_hosts"), [(8, "", None), (3, "mpi", None), (4, "", ())])
def test_histories_and_trees_are_exact(ranks, transports, two_hosts):
    options = {"two_hosts": two_hosts, "OSC_RDMA_TRANSPORTS": transports, "OSC_RDMA_TEST_EXAMPLES": "400"}
    assert_passed(run_python(ranks, *PYTEST, *spmd_tests("dict", "task_pool"), **options))


def test_memory_returns_after_deletions(shared):
    assert_finished(shared.run_program("dicts", 2, "memory_returns"))


@pytest.mark.parametrize(("limit", "transports"), [("RLIMIT_FSIZE", "tcp"), ("RLIMIT_AS", "")])
def test_nothing_is_lost_when_memory_runs_out(limit, transports):
    assert_finished(run_program("full_dict", 2, limit, OSC_RDMA_TRANSPORTS=transports))


@pytest.mark.parametrize("transports", ["fifo", "tcp"], ids="through-{}".format)
def test_threads_have_their_own_answers(shared, transports):
    assert_finished(shared.run_program("dicts", 2, "threads", OSC_RDMA_TRANSPORTS=transports))


def test_ctrl_c_loses_no_write_that_a_batch_has_taken(shared):
    assert_finished(shared.run_program("dicts", 2, "interrupted_batches", OSC_RDMA_TRANSPORTS="tcp"))


@pytest.mark.parametrize("transports", ["", "tcp", "mpi"], ids="through-{}".format)
def test_a_shard_grows_while_its_owner_keeps_the_gil(shared, tmp_path, transports):
    os.mkfifo(fifo := tmp_path / "fifo")
    assert_finished(shared.run_program("dicts", 2, "owner_keeps_the_gil", fifo, OSC_RDMA_TRANSPORTS=transports))


@pytest.mark.parametrize("transports", ["", "mpi"], ids="through-{}".format)
def test_a_rank_at_its_end_still_holds_its_items(transports):
    outcome = run_program("dicts", 2, "never_freed", OSC_RDMA_TRANSPORTS=transports)
    assert (outcome.status, outcome.reports("total:")) == (0, ["100"])


@ONE_HOST_OR_TWO
@pytest.mark.parametrize("scenario", ["killed_amid_a_change", "killed_in_a_task"])
def test_all_survivors_name_a_rank_that_is(scenario, two_hosts):
    outcome = run_program("dicts", 4, scenario, around_rank=HIDE_ANY_DEATH, two_hosts=two_hosts, OSC_RDMA_TIMEOUT="1")
    assert sorted(outcome.reports("named by:")) == ["0", "1", "2"]
