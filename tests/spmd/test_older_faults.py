"""The faults of older implementations, and the test that looks for each.

test_win_regions.py
    Page rounding that makes neighbours overlap: test_neighbours_on_one_page_attach_and_detach_in_any_order
    Detach that matches a containing region: test_a_refused_attach_or_detach_leaves_the_table_as_it_was
    Detach of a zero-length attach: test_an_empty_region_attaches_and_detaches_like_any_other
    The wrong element size when a table shifts, and a full table refusing a range that it already holds:
        test_the_table_grows_and_shifts_and_always_accepts_a_range_that_it_holds
test_strict.py
    An in-flux mark left behind on an error: test_a_failed_registration_rolls_attach_back
    A lock left behind on an error: test_a_failed_registration_of_the_pool_fails_one_operation_and_leaves_no_lock
    Put alignment ignored: test_unaligned_writes_never_disturb_bytes_that_their_owner_is_storing_to
    A registration failure not checked: test_a_failed_registration_fails_creation_on_all_and_leaks_nothing
test_win_operations.py
    32-bit sizes: test_displacements_strides_and_counts_may_pass_32_bits
This file
    An unaligned compare-and-swap fetched from the unrounded address:
        test_an_unaligned_compare_and_swap_fetches_its_own_bytes_from_an_aligned_fragment
    A ring slot published before its data: test_a_stream_of_mixed_sizes_arrives_whole_over_many_laps_of_the_ring
    Lazy freeing of more slots than the ring has: test_small_messages_lap_the_ring_many_times_before_one_flush
    A short or failed CMA transfer taken for success: test_a_cma_transfer_that_stops_at_a_protected_page_raises
"""

import ctypes
import mmap

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.windows import WORLD, describe, expose, fails_with, hinted, host_comm, locked

from osc_rdma import Win

pytestmark = pytest.mark.skipif(WORLD.size == 1, reason="a rank alone uses no transport")
PAGE = mmap.PAGESIZE


@pytest.fixture
def neighbours():
    if min(WORLD.allgather(host_comm().size)) == 1:
        pytest.skip("needs two ranks on each host")
    return host_comm()


def noise(size, *seed):
    return np.random.default_rng(seed).integers(1, 256, size, "u1")


@pytest.mark.parametrize("dtype", ["i2", "i4", "i8"])
def test_an_unaligned_compare_and_swap_fetches_its_own_bytes_from_an_aligned_fragment(monkeypatch, dtype):
    monkeypatch.setenv("OSC_RDMA_STRICT", "alignment=64")
    expected = noise(256, 0)
    with hinted(osc_rdma_transports="strict") as info, expose("create", expected, info=info) as w:
        with w.epoch():
            for offset in (1, 13, 63, 127):
                held = expected[offset:][: np.dtype(dtype).itemsize].view(dtype)
                for compare in (held + 1, held.copy()):
                    old = np.zeros_like(held)
                    w.win.Compare_and_swap(~held, compare, old, w.right, offset)
                    w.win.Flush(w.right)
                    assert old == held
                held[:] = ~held
        assert_array_equal(w.settled(), expected)


def test_a_stream_of_mixed_sizes_arrives_whole_over_many_laps_of_the_ring(neighbours):
    """Each lap lays other bytes over the last one's, so a message that is read too early is wrong."""
    size = 4 << 20
    ends = np.cumsum(np.random.default_rng(1).choice([1, 8, 9, 63, 200, 2047, 2049, 20_001], 3000))
    cuts = ends[ends < size].tolist()
    with hinted(osc_rdma_transports="fifo") as info, expose("create", np.zeros(size, "u1"), neighbours, info) as w:
        for turn in range(3):
            sent, got = noise(size, turn, w.rank), np.zeros(size, "u1")
            with w.epoch():
                for move, buffer in ((w.win.Put, sent), (w.win.Get, got)):
                    for start, piece in zip([0, *cuts], np.split(buffer, cuts), strict=True):
                        move(piece, w.right, start)
                    w.win.Flush(w.right)
            assert np.array_equal(got, sent)
            assert np.array_equal(w.settled(), noise(size, turn, w.left))


def test_small_messages_lap_the_ring_many_times_before_one_flush(neighbours):
    count, one = 100_000, np.ones(1, "i8")
    with hinted(osc_rdma_transports="fifo") as info, expose("create", np.zeros(1, "i8"), neighbours, info) as w:
        tickets = np.zeros((count // 1000, 1), "i8")
        with w.epoch():
            for ticket in tickets:
                for _ in range(999):
                    w.win.Accumulate(one, w.right)
                w.win.Fetch_and_op(one, ticket, w.right)
        assert_array_equal(tickets.ravel(), np.arange(999, count, 1000))
        assert w.settled()[0] == count


@pytest.mark.parametrize("page", [0, 5], ids=["failed", "short"])
@pytest.mark.parametrize("call", ["Put", "Get"])
def test_a_cma_transfer_that_stops_at_a_protected_page_raises(neighbours, call, page):
    def protect(protection):
        address, size = ctypes.c_void_p(local.ctypes.data + page * PAGE), ctypes.c_size_t(PAGE)
        assert ctypes.CDLL(None).mprotect(address, size, protection) == 0
        neighbours.Barrier()

    local, buffer = np.frombuffer(mmap.mmap(-1, 8 * PAGE), "u1"), noise(8 * PAGE, 0)
    with hinted(osc_rdma_transports="shm,cma") as info:
        w = describe(Win.Create_dynamic(info, neighbours), local, local.ctypes.data, neighbours)
    if "cma" not in w.transports:
        w.win.Free()
        pytest.skip("cross-memory attach is denied here")
    w.win.Attach(local)
    protect(0)
    with locked(w.win, w.right), fails_with(MPI.ERR_OTHER, f"rank {w.right}"):
        getattr(w.win, call)(buffer, w.right, w.at(w.right))
        w.win.Flush(w.right)
    neighbours.Barrier()
    protect(mmap.PROT_READ | mmap.PROT_WRITE)
    with locked(w.win, w.right):
        w.win.Put(noise(8 * PAGE, 1), w.right, w.at(w.right))
    assert_array_equal(w.settled(), noise(8 * PAGE, 1))
    w.win.Detach(local)
    w.win.Free()
