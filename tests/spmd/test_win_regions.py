"""Regions of a dynamic window are exact byte ranges, counted by reference, and may come and go at any time."""

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.windows import dynamic_over, expose, fails_with, locked

import osc_rdma


@pytest.fixture(params=[np.zeros, osc_rdma.zeros], ids=["ordinary", "shareable"])
def w(request):
    with dynamic_over(request.param((4096,), "i8")) as exposed:
        yield exposed


def put(w, first, values):
    """Collective: write to the neighbour's pool, once all ranks have attached and detached."""
    w.comm.Barrier()
    values = np.array(values)
    with locked(w.win, w.right):
        w.win.Put(values, w.right, w.at(w.right, first))
    w.comm.Barrier()


def assert_unreachable(w, first, count=1):
    w.comm.Barrier()
    with locked(w.win, w.right), fails_with(MPI.ERR_RMA_RANGE, f"rank {w.right}"):
        w.win.Put(np.full(count, -1), w.right, w.at(w.right, first))
        w.win.Flush(w.right)
    assert -1 not in w.settled()


def test_neighbours_on_one_page_attach_and_detach_in_any_order(w):
    attached, expected = [3, 0, 4, 1, 2], np.zeros((5, 3), "i8")
    rows = w.local[:15].reshape(5, 3)
    for row in attached:
        w.win.Attach(rows[row])
    for turn, leaving in enumerate([2, 0, 4, 1, 3], start=1):
        w.comm.Barrier()
        expected[attached] = turn
        with locked(w.win, w.right):
            for row in attached:
                w.win.Put(expected[row], w.right, w.at(w.right, 3 * row))
        assert_array_equal(w.settled()[:15], expected.ravel())
        w.win.Detach(rows[leaving])
        attached.remove(leaving)


def test_bytes_beside_a_region_are_out_of_range(w):
    w.win.Attach(w.local[4:8])
    for first, count in ((3, 1), (8, 1), (3, 2), (7, 2), (3, 6)):
        assert_unreachable(w, first, count)
    w.win.Detach(w.local[4:8])


def test_a_detached_region_is_out_of_range_although_it_was_reached_before(w):
    gone, kept = w.local[:2], w.local[2:4]
    w.win.Attach(gone)
    w.win.Attach(kept)
    put(w, 0, [1, 2])
    w.win.Detach(gone)
    assert_unreachable(w, 0)
    put(w, 2, [3, 4])
    assert_array_equal(w.settled()[:4], [1, 2, 3, 4])
    w.win.Detach(kept)


def test_a_region_attached_again_has_its_new_length(w):
    for length in (2, 1500, 1):
        w.win.Attach(w.local[:length])
        put(w, 0, [length] * length)
        assert_array_equal(w.settled()[:length], length)
        assert_unreachable(w, length)
        w.win.Detach(w.local[:length])


def test_a_region_attached_during_a_peers_epoch_is_found(w):
    regions, value = [w.local[:1], w.local[2000:2001]], np.array([6])
    with w.epoch():
        for first, region in zip((0, 2000), regions, strict=True):
            w.win.Attach(region)
            w.comm.Barrier()
            w.win.Put(value, w.right, w.at(w.right, first))
            w.win.Flush(w.right)
    assert_array_equal(np.flatnonzero(w.settled()), [0, 2000])
    for region in regions:
        w.win.Detach(region)


def test_an_identical_range_stays_until_its_last_detach(w):
    region = w.local[:2]
    w.win.Attach(region)
    w.win.Attach(region)
    w.win.Detach(region)
    put(w, 0, [1, 2])
    assert_array_equal(w.settled()[:2], [1, 2])
    w.win.Detach(region)
    assert_unreachable(w, 0)


def test_a_refused_attach_or_detach_leaves_the_table_as_it_was(w):
    region = w.local[10:20]
    w.win.Attach(region)
    for first, end in ((5, 11), (19, 25), (12, 14), (5, 25), (10, 15), (10, 25)):
        with fails_with(MPI.ERR_RMA_ATTACH, "(?i)overlap"):
            w.win.Attach(w.local[first:end])
    for first, end in ((12, 14), (5, 25), (30, 32)):
        with fails_with(MPI.ERR_RMA_ATTACH):
            w.win.Detach(w.local[first:end])
    put(w, 10, range(10))
    assert_array_equal(w.settled()[10:20], np.arange(10))
    assert_unreachable(w, 20)
    w.win.Detach(region)
    with fails_with(MPI.ERR_RMA_ATTACH):
        w.win.Detach(region)


def test_an_empty_region_attaches_and_detaches_like_any_other(w):
    empty = MPI.buffer.fromaddress(w.at(w.rank, 4), 0)
    w.win.Attach(w.local[:2])
    w.win.Attach(empty)
    assert_unreachable(w, 4)
    w.win.Detach(empty)
    put(w, 0, [1, 2])
    assert_array_equal(w.settled()[:2], [1, 2])
    w.win.Detach(w.local[:2])


def test_the_table_grows_and_shifts_and_always_accepts_a_range_that_it_holds(w):
    count = w.scaled(1000, 24)
    regions, order = w.local[: 4 * count].reshape(-1, 4)[:, :2], np.random.default_rng(3).permutation(count)
    for index in order:
        w.win.Attach(regions[index])
        w.win.Attach(regions[order[0]])
        w.win.Detach(regions[order[0]])
    for index in order[::2]:
        w.win.Detach(regions[index])
    w.comm.Barrier()
    expected = np.zeros((count, 4), "i8")
    with locked(w.win, w.right):
        for index in order[1::2].tolist():
            expected[index, :2] = index + 1
            w.win.Put(expected[index, :2], w.right, w.at(w.right, 4 * index))
    assert_array_equal(w.settled()[: 4 * count], expected.ravel())
    assert_unreachable(w, 4 * int(order[0]))
    for index in order[1::2]:
        w.win.Detach(regions[index])


@pytest.mark.parametrize("flavor", ["allocate", "create", "shared"])
def test_only_dynamic_windows_take_regions(flavor):
    with expose(flavor, np.zeros(1)) as w:
        for call in (w.win.Attach, w.win.Detach):
            with fails_with(MPI.ERR_RMA_FLAVOR):
                call(np.zeros(1))
