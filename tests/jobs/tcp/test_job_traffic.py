"""What the network transports send, and when, on loopback."""

import pytest
from support.launch import assert_finished, run_program

FORCED = {"OSC_RDMA_TRANSPORTS": "tcp"}
both = pytest.mark.parametrize("transport", ["tcp", "ofi"])


@both
def test_two_ranks_flood_each_other_in_bounded_memory(transport):
    assert_finished(run_program("tcp_traffic", 2, "flood", OSC_RDMA_TRANSPORTS=transport, OSC_RDMA_OFI_DEVICE="lo"))


@both
def test_what_nobody_flushes_still_arrives(transport):
    assert_finished(run_program("tcp_traffic", 2, "unflushed", OSC_RDMA_TRANSPORTS=transport, OSC_RDMA_OFI_DEVICE="lo"))


def test_a_put_or_a_fetch_and_add_with_its_flush_is_one_round_trip():
    assert_finished(run_program("tcp_traffic", 2, "round_trips", **FORCED))


def test_atomics_and_locks_pass_an_unfinished_bulk_transfer():
    assert_finished(run_program("tcp_traffic", 2, "overtaking", **FORCED))


def test_accumulates_keep_their_order_across_the_lanes():
    assert_finished(run_program("tcp_traffic", 2, "order", **FORCED))


def test_locks_and_accumulates_are_atomic_across_shared_memory_and_the_network():
    assert_finished(run_program("tcp_traffic", 4, "mixed", OSC_RDMA_TRANSPORTS="^mpi"))
