"""When requests overlap their transfers, and whose failure is whose."""

import pytest
from support.launch import HIDE_DEATH, LAUNCHER, assert_finished, run_program

ON_MPI = {"OSC_RDMA_TRANSPORTS": "mpi"}


@pytest.mark.parametrize(
    ("arguments", "options", "expected"),
    [
        ([], {}, "overlap"),
        ([], {"runner": LAUNCHER}, "overlap"),
        ([], {"runner": LAUNCHER, "OSC_RDMA_REQUESTS": "finished"}, "finished"),
        ([], {"OSC_RDMA_TRANSPORTS": "fifo"}, "overlap"),
        (["serialized"], {}, "finished"),
        (["threadless"], {}, "finished"),
    ],
)
def test_requests_overlap_if_the_thread_level_allows(arguments, options, expected):
    outcome = run_program("overlapping", 2, "stopped", *arguments, **{"OSC_RDMA_TRANSPORTS": "tcp"} | options)
    assert_finished(outcome)
    assert outcome.reports("requests:") == [expected]


@pytest.mark.parametrize("transport", ["tcp", "fifo", "mpi"])
def test_our_waitall_has_the_results_and_statuses_of_mpi4pys(shared, transport):
    assert_finished(shared.run_program("waiting_for_all", 2, "results", OSC_RDMA_TRANSPORTS=transport))


@pytest.mark.parametrize("scenario", ["without_the_thread", "refused", "interrupted", "bad_arguments", "beside_null"])
def test_our_waitall_finishes_our_requests_itself(shared, scenario):
    run = run_program if scenario == "without_the_thread" else shared.run_program  # which must not have started yet
    assert_finished(run("waiting_for_all", 2, scenario, OSC_RDMA_TRANSPORTS="tcp"))


def test_a_wait_moves_a_message_that_our_request_depends_on_in_the_mpi_beneath():
    assert_finished(run_program("waiting_for_all", 3, "behind_a_message", OSC_RDMA_TRANSPORTS="tcp"))


def test_a_refusal_fails_its_own_request_and_no_other_on_the_mpi_beneath(shared):
    assert_finished(shared.run_program("overlapping", 2, "refused", OSC_RDMA_TRANSPORTS="tcp"))


def test_every_call_that_takes_requests_is_safe_on_the_mpi_beneath(shared):
    assert_finished(shared.run_program("completion_calls", 2, OSC_RDMA_TRANSPORTS="tcp"))


def test_first_requests_of_two_threads_start_one_thread():
    assert_finished(run_program("request_threads", 2, OSC_RDMA_TRANSPORTS="tcp"))


def test_requests_to_a_rank_that_dies_fail():
    outcome = run_program("overlapping", 2, "dead", around_rank=HIDE_DEATH, OSC_RDMA_TRANSPORTS="tcp")
    assert outcome.reports("raised:") == ["both"]


def test_flush_all_is_one_call_of_the_mpi_beneath():
    assert_finished(run_program("overlapping", 3, "flush_all", OSC_RDMA_TRANSPORTS="mpi"))


def test_a_deferred_failure_is_the_flushs_and_spares_later_transfers(shared):
    assert_finished(shared.run_program("overlapping", 2, "deferred_refusal", **ON_MPI))


def test_a_busy_target_holds_up_no_request_to_another():
    assert_finished(run_program("overlapping", 3, "busy_bystander", **ON_MPI))


def test_requests_finish_in_a_handler_at_exit():
    outcome = run_program("overlapping", 2, "at_exit", OSC_RDMA_TRANSPORTS="tcp")
    assert_finished(outcome)
    assert outcome.reports("fetched:") == ["5"] * 4
