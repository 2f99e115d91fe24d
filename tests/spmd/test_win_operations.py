"""Each operation moves the right bytes, in every kind of epoch and at every size."""

import mmap

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.windows import EPOCHS, WORLD, describe, expose, locked

from osc_rdma import Win


def test_every_operation_works_in_every_kind_of_epoch(any_flavor):
    with expose(any_flavor, np.zeros(8, "i8")) as w:
        for number, kind in enumerate(EPOCHS):
            with locked(w.win, w.rank):
                w.local[:] = 100 * w.rank + np.arange(8)
            w.comm.Barrier()
            mine, theirs = np.array([1000 * number + w.rank]), 1000 * number + w.left
            there, here = 100 * w.right + np.arange(8), 100 * w.rank + np.arange(8)
            fetched = np.full((5, 1), -1)
            with w.epoch(kind):
                w.win.Put(mine, w.right, w.at(w.right, 0))
                w.win.Accumulate(mine, w.right, w.at(w.right, 1))
                w.win.Get(fetched[0], w.right, w.at(w.right, 2))
                w.win.Get_accumulate(mine, fetched[1], w.right, w.at(w.right, 3))
                w.win.Fetch_and_op(mine, fetched[2], w.right, w.at(w.right, 4))
                w.win.Compare_and_swap(mine, there[5:6], fetched[3], w.right, w.at(w.right, 5))
                w.win.Compare_and_swap(mine, there[5:6], fetched[4], w.right, w.at(w.right, 6))
            assert_array_equal(fetched.ravel(), there[2:7], kind)
            here[[0, 5]] = theirs
            here[[1, 3, 4]] += theirs
            assert_array_equal(w.settled(), here, kind)


def test_every_rank_reaches_every_rank_and_itself(any_flavor):
    with expose(any_flavor, np.zeros(WORLD.size + 1, "i8")) as w:
        name = np.array([w.rank + 1])
        with w.epoch():
            for target in range(w.size):
                w.win.Put(name, target, w.at(target, w.rank + 1))
                w.win.Accumulate(name, target, w.at(target))
        names = np.arange(1, w.size + 1)
        assert_array_equal(w.settled()[: w.size + 1], [names.sum(), *names])


def _sizes(largest_power):
    return [0, *(size + step for size in 2 ** np.arange(1, largest_power + 1) for step in (-1, 0, 1))]


def test_transfers_of_any_size_and_alignment_touch_only_their_own_bytes(any_flavor):
    with expose(any_flavor, np.zeros(5 << 20, "u1")) as w:
        sizes = [*_sizes(17), (3 << 20) + 5] if not w.slow else [0, 1, 7, 63, 65, 1025, 4097, 70_001]
        offsets = np.cumsum([3, *(size + 1 for size in sizes)])
        spans = [slice(int(offset), int(offset + size)) for offset, size in zip(offsets, sizes, strict=False)]
        data = np.random.default_rng(1).integers(1, 256, w.local.size, "u1")
        got, replaced, expected = np.zeros((3, data.size), "u1")
        with w.epoch():
            for span in spans:
                expected[span] = data[span]
                w.win.Put(data[span], w.right, w.at(w.right, span.start))
            w.win.Flush(w.right)
            for span in spans:
                w.win.Get(got[span], w.right, w.at(w.right, span.start))
            w.win.Flush(w.right)
            for span in spans:
                w.win.Get_accumulate(data[span], replaced[span], w.right, w.at(w.right, span.start))
                w.win.Accumulate(data[span], w.right, w.at(w.right, span.start))
        assert np.array_equal(got, expected)
        assert np.array_equal(replaced, expected)
        assert np.array_equal(w.settled(), 3 * expected)


def test_megabytes_are_moved_and_summed_whole(flavor):
    values = np.arange(300_001, dtype="f8")
    with expose(flavor, np.zeros_like(values)) as w:
        if "strict" in w.transports:
            values = values[:20_001]
        got = np.zeros_like(values)
        with locked(w.win, w.right):
            w.win.Put(values, w.right, w.at(w.right))
            w.win.Flush(w.right)
            w.win.Accumulate(values, w.right, w.at(w.right))
            w.win.Flush(w.right)
            w.win.Get(got, w.right, w.at(w.right))
        assert_array_equal(got, 2 * values)


def test_operations_on_proc_null_do_nothing(flavor):
    nobody, source, result = MPI.PROC_NULL, np.array([1]), np.array([-7])
    with expose(flavor, np.full(2, 5)) as w:
        with w.epoch():
            w.win.Put(source, nobody, 10**9)
            w.win.Get(result, nobody)
            w.win.Accumulate(source, nobody)
            w.win.Get_accumulate(source, result, nobody)
            w.win.Fetch_and_op(source, result, nobody)
            w.win.Compare_and_swap(source, source, result, nobody)
            w.win.Put(None, nobody)
            requests = [w.win.Rput(source, nobody), w.win.Rget(result, nobody), w.win.Raccumulate(source, nobody)]
            MPI.Request.Waitall([*requests, w.win.Rget_accumulate(source, result, nobody)])
        assert result[0] == -7
        assert_array_equal(w.settled(), 5)


def test_the_receiving_side_may_be_larger_than_the_sending_side(flavor):
    with expose(flavor, np.arange(8, dtype="i")) as w:
        source, got = np.full(2, 9, "i"), np.full(4, -1, "i")
        with w.epoch():
            w.win.Put(source, w.right, (w.at(w.right), 4, MPI.INT))
            w.win.Get(got, w.right, (w.at(w.right, 6), 2, MPI.INT))
        assert_array_equal(got, [6, 7, -1, -1])
        assert_array_equal(w.settled(), [9, 9, 2, 3, 4, 5, 6, 7])


def test_compare_and_swap_works_at_any_byte_offset(flavor):
    with expose(flavor, np.arange(96, dtype="u1")) as w:
        expected = np.arange(96, dtype="u1")
        with locked(w.win, w.right, MPI.LOCK_SHARED):
            for width in (1, 2, 4, 8):
                for offset in w.scaled(range(54, 68), [63]):
                    flag = expected[offset : offset + width].view(f"u{width}")
                    old, results = flag.copy(), np.zeros((2, 1), flag.dtype)
                    new, mismatch = ~old, old ^ 1
                    w.win.Compare_and_swap(new, mismatch, results[0], w.right, w.at(w.right, offset))
                    w.win.Compare_and_swap(new, old, results[1], w.right, w.at(w.right, offset))
                    w.win.Flush(w.right)
                    assert_array_equal(results, old[0], f"{width} bytes at {offset}")
                    flag[:] = new
        assert_array_equal(w.settled(), expected)


def test_many_operations_may_be_pending_at_once(flavor):
    """Far more messages than any ring has slots, or any origin credits."""
    with expose(flavor, np.zeros(5000, "i8")) as w:
        count = w.scaled(5000, 200)
        values, got = np.arange(1, count + 1).reshape(-1, 1), np.zeros((count, 1), "i8")
        with w.epoch("fence"):
            for index, value in enumerate(values):
                w.win.Put(value, w.right, w.at(w.right, index))
        with w.epoch("fence"):
            for index, word in enumerate(got):
                w.win.Get(word, w.left, w.at(w.left, index))
        assert_array_equal(got, values)


@pytest.mark.parametrize("unit", [1, 8])
@pytest.mark.unchecked("two of its puts overlap")
def test_displacements_strides_and_counts_may_pass_32_bits(unit):
    far = (1 << 32) + 4096
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
    local = np.frombuffer(mmap.mmap(-1, far + 4096, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve), "i8")
    w = describe(Win.Create(local, unit, comm=WORLD), local)
    both_ends = MPI.INT64_T.Create_hvector(2, 1, far).Commit()
    values, old = np.array([3, 4]), np.array([-1])
    assert w.win.Get_attr(MPI.WIN_SIZE) == far + 4096
    with w.epoch():
        w.win.Put(values, w.right, far // unit)
        w.win.Put([values, MPI.INT64_T], w.right, (16 // unit, 1, both_ends))
        w.win.Put([values, 8, MPI.BYTE], w.right, (8 // unit, (1 << 32) + 1, MPI.BYTE))
        w.win.Flush(w.right)
        w.win.Fetch_and_op(values[:1], old, w.right, (far + 8) // unit)
    w.comm.Barrier()
    with locked(w.win, w.rank):
        assert_array_equal(local[:3], [0, 3, 3])
        assert_array_equal(local[far // 8 :][:3], [3, 7, 4])
    assert old[0] == 4
    both_ends.Free()
    w.win.Free()
