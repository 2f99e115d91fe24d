"""Faults of `tcp` end in an exception that names the rank, and a peer that is only stopped is no fault."""

import pytest
from support.launch import HIDE_DEATH, assert_finished, run_program

FORCED = {"OSC_RDMA_TRANSPORTS": "tcp"}


def test_a_reset_inside_a_message_fails_both_ends_and_applies_nothing_twice():
    assert_finished(run_program("tcp_faults", 2, "reset", **FORCED))


def test_a_peer_that_is_stopped_for_longer_than_the_timeout_is_awaited():
    assert_finished(run_program("tcp_faults", 3, "stopped", OSC_RDMA_TIMEOUT="2", **FORCED))


def test_a_lack_of_descriptors_at_either_end_is_an_error_that_passes():
    assert_finished(run_program("tcp_faults", 2, "descriptors", **FORCED))


def test_silent_callers_that_hold_the_last_descriptors_make_way():
    assert_finished(run_program("tcp_faults", 2, "hoarders", **FORCED))


@pytest.mark.parametrize(
    ("transport", "call"),
    [("tcp", "Flush"), ("tcp", "Put"), ("tcp", "Fence"), ("tcp", "Lock"), ("ofi", "Put"), ("ofi", "Fence")],
)
def test_a_dead_peer_is_named_even_if_its_child_lives_on(transport, call):
    settings = {"OSC_RDMA_TRANSPORTS": transport, "OSC_RDMA_OFI_DEVICE": "lo", "OSC_RDMA_TIMEOUT": "1"}
    outcome = run_program("tcp_faults", 2, "death", call, around_rank=HIDE_DEATH, **settings)
    (seconds,) = outcome.reports("raised after:")
    assert float(seconds) < 10
