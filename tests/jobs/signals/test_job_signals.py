"""Every wait can be interrupted, and a signal handler neither deadlocks its own rank nor holds up others."""

import pytest
from support.launch import assert_finished, run_program

BY_AGENT = ["shm,fifo", "tcp"]
# Every way in which an origin holds an accumulate lock, or holds off `Detach`.
HOLDERS = [
    ("allocate", "^mpi"),
    ("dynamic-shareable", "^mpi"),
    ("dynamic", "shm,cma"),
    ("allocate", "mpi"),
    ("dynamic", "strict"),
]


@pytest.mark.parametrize("transports", ["^mpi", "mpi"], ids=["without-mpi", "through-mpi"])
def test_a_wait_for_a_late_rank_can_be_interrupted_and_repeated(shared, transports):
    assert_finished(shared.run_program("interrupted_calls", 2, "late_peer", OSC_RDMA_TRANSPORTS=transports))


@pytest.mark.parametrize("transports", BY_AGENT)
@pytest.mark.parametrize("scenario", ["stopped_target", "direct_waits"])
def test_a_wait_for_a_stopped_rank_can_be_interrupted_and_repeated(shared, scenario, transports):
    assert_finished(shared.run_program("interrupted_calls", 2, scenario, OSC_RDMA_TRANSPORTS=transports))


def test_an_interrupted_lock_leaves_no_epoch_open_in_a_checked_job():
    assert_finished(run_program("interrupted_calls", 2, "checked_lock", OSC_RDMA_TRANSPORTS="tcp", OSC_RDMA_CHECK="1"))


def test_begun_accesses_to_a_stopped_owner_overlap_and_their_waits_can_be_interrupted(shared):
    assert_finished(shared.run_program("interrupted_calls", 2, "spread_data", OSC_RDMA_TRANSPORTS="tcp"))


@pytest.mark.parametrize(("flavor", "transports"), HOLDERS)
@pytest.mark.parametrize("scenario", ["accumulates", "blocks_amid_accumulates", "raises_amid_accumulates"])
def test_a_handler_never_runs_under_an_accumulate_lock(shared, scenario, flavor, transports):
    assert_finished(shared.run_program("signal_handlers", 2, scenario, flavor, OSC_RDMA_TRANSPORTS=transports))


@pytest.mark.parametrize("transports", BY_AGENT)
def test_peers_are_served_while_a_handler_blocks(shared, transports):
    assert_finished(
        shared.run_program("signal_handlers", 2, "blocks_in_a_serving_wait", OSC_RDMA_TRANSPORTS=transports)
    )


@pytest.mark.parametrize("scenario", ["in_detach", "in_fence", "in_direct", "overdue", "handlers_stay_as_they_are"])
def test_a_handler_may_repeat_the_call_that_it_interrupts(shared, scenario):
    run = run_program if scenario == "handlers_stay_as_they_are" else shared.run_program  # from the first call on
    assert_finished(run("signal_handlers", 2, scenario, OSC_RDMA_TRANSPORTS="shm,fifo"))


@pytest.mark.parametrize("transports", ["^mpi", "mpi"], ids=["without-mpi", "through-mpi"])
def test_blocked_calls_answer_ctrl_c_and_can_go_on(shared, transports):
    assert_finished(shared.run_program("interrupted", 2, OSC_RDMA_TRANSPORTS=transports))


def test_a_wait_on_a_stopped_rank_goes_on_when_that_rank_does():
    assert_finished(run_program("stopped_rank", 2))
