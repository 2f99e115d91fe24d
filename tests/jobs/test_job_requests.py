"""When requests overlap their transfers, and whose failure is whose."""

import pytest
from support.launch import HIDE_DEATH, assert_finished, run_program

LAUNCHER = ("-m", "osc_rdma")
OVERLAP = {"OSC_RDMA_REQUESTS": "overlap"}


@pytest.mark.parametrize(
    ("arguments", "options", "expected"),
    [
        ([], {}, "finished"),
        ([], {"runner": LAUNCHER}, "overlap"),
        ([], {"runner": LAUNCHER, "OSC_RDMA_REQUESTS": "finished"}, "finished"),
        ([], OVERLAP | {"OSC_RDMA_TRANSPORTS": "fifo"}, "overlap"),
        (["serialized"], OVERLAP, "finished"),
    ],
)
def test_requests_overlap_if_asked_or_launched_and_the_thread_level_allows(arguments, options, expected):
    outcome = run_program("overlapping", 2, "stopped", *arguments, **{"OSC_RDMA_TRANSPORTS": "tcp"} | options)
    assert_finished(outcome)
    assert outcome.reports("requests:") == [expected]


def test_a_refusal_fails_its_own_request_and_neither_others_nor_the_flush():
    assert_finished(run_program("overlapping", 2, "refused", OSC_RDMA_TRANSPORTS="tcp", **OVERLAP))


def test_requests_to_a_rank_that_dies_fail():
    outcome = run_program("overlapping", 2, "dead", around_rank=HIDE_DEATH, OSC_RDMA_TRANSPORTS="tcp", **OVERLAP)
    assert outcome.reports("raised:") == ["both"]


def test_flush_all_is_one_call_of_the_mpi_beneath():
    assert_finished(run_program("overlapping", 3, "flush_all", OSC_RDMA_TRANSPORTS="mpi"))
