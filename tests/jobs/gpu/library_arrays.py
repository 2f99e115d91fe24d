"""`GlobalArray` with the arrays of the library in `LIBRARY`. pytest runs this on all ranks."""

import gc
import math
import os
import runpy
import sys

import ml_dtypes
import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.launch import TESTS
from support.libraries import IS_ON_GPU, LIKE, NAME, given, seen
from support.windows import WORLD

from osc_rdma import GlobalArray

IS_DIRECT = os.environ.get("EXPECTED_ROUTE") == "mapped"
imitated = pytest.mark.skipif(NAME != "imitation", reason="only the imitation lets a test at its streams")
direct = pytest.mark.skipif(not IS_DIRECT, reason="some block is not mapped, with atomics, on each rank's GPU")
if NAME == "imitation":
    from support import gpu

RANK, SIZE = WORLD.rank, WORLD.size


def numbered(shape, dtype="f4"):
    return (np.arange(math.prod(shape)) % 199).reshape(shape).astype(dtype)


def filled(whole, **options):
    array = GlobalArray(whole.shape, whole.dtype, like=LIKE, **options)
    array.local = whole[array.local_slices]
    array.sync()
    return array


def assert_holds(array, whole):
    array.sync()
    assert_array_equal(np.asarray(array), whole, strict=True)
    array.sync()


@imitated
@direct
@pytest.mark.parametrize("ids_type", ["i8", "i4"])
@pytest.mark.parametrize("form", [{}, {"grid": (1, 0)}, {"ghosts": 1}], ids=["rows", "columns", "halo"])
def test_a_gather_and_a_scatter_add_are_one_launch_each_and_the_host_goes_on(ids_type, form):
    whole, ids = numbered((50, 32)), np.random.default_rng(1).integers(-50, 50, (3, 40)).astype(ids_type)
    with filled(whole, **form) as table, gpu.Stream() as stream:
        there, ones, out = given(ids), given(np.ones((3, 40, 32), "f4")), given(np.zeros((3, 40, 32), "f4"))
        table[there]  # maps the blocks
        before = gpu.stand_in("launches")
        with stream.held():
            rows = table[there]
            assert gpu.stand_in("launches") == before + 1
            assert table.take(there, out=out) is out
            columns = table[:, there[0, :1]] if -32 <= ids[0, 0] < 32 else pytest.fail("choose another seed")
            assert gpu.stand_in("launches") == before + 3
        table.sync()
        with stream.held():
            table.accumulate(there, ones)
            assert gpu.stand_in("launches") == before + 4
            pending = table.accumulate_async(there, 2, np.subtract)
            assert not pending.test()
        pending.wait()
        assert_array_equal(seen(rows), whole[ids])
        assert_array_equal(seen(out), whole[ids])
        assert_array_equal(seen(columns), whole[:, ids[0, :1]])
        np.add.at(whole, ids, -SIZE)
        assert_holds(table, whole)


@pytest.mark.parametrize("bad", [10, -11, 1 << 40])
@pytest.mark.parametrize("call", ["take", "accumulate"])
def test_a_bad_index_touches_nothing_and_raises_by_the_next_sync(call, bad):
    whole = numbered((10, 3))
    with filled(whole) as table:
        out, raised = given(np.full((1, 3), 7, "f4")), []
        for step in (lambda: RANK or getattr(table, call)(given([bad]), out), table.sync):
            try:
                step()
            except (IndexError, MPI.Exception) as error:
                raised.append(error)
        assert RANK or (len(raised) == 1 and f"index {bad} is out of bounds for axis 0 with size 10" in str(raised[0]))
        assert not IS_DIRECT or len(raised) == 1, "a sync that fails on one rank fails on all"
        assert (seen(out) == 7).all()
        assert_holds(table, whole)


@direct
def test_a_bad_index_that_nothing_has_reported_is_raised_by_free():
    table = filled(numbered((10, 3)))
    table[given([3, 12])]
    with pytest.raises(IndexError, match="index 12"):
        table.free()
    assert "freed" in repr(table)


@pytest.mark.parametrize("dtype", ["?", "i1", "i4", "u8", "f2", ml_dtypes.bfloat16, "f8", "c8", "c16"])
def test_each_dtype_is_taken_and_added_to_with_repeats(dtype):
    whole, ids = (numbered((9, 3)) % 5).astype(dtype), np.array([8, 0, 8, 4, -1])
    with filled(whole) as table:
        assert_array_equal(seen(table[given(ids)]), whole[ids], strict=True)
        table.sync()
        table.accumulate(given(ids), given(np.ones((5, 3), dtype)))
        for _ in range(SIZE):
            np.add.at(whole, ids, np.ones((5, 3), dtype))
        assert_holds(table, whole)


@pytest.mark.parametrize("like", [LIKE, None], ids=["its own", "numpy's"])
def test_indices_values_and_out_may_be_strided_and_of_other_types(like):
    """Without `like`, the array is in host memory."""
    whole, ids = numbered((12, 4)), np.array([[11, 0], [3, 0], [-2, 0]], "i2")
    with GlobalArray.from_local(given(np.array_split(whole, SIZE)[RANK]), like=like) as table:
        there, wide = given(ids)[:, 0], given(np.zeros((4, 3), "f4"))
        assert_array_equal(seen(table.take(there, out=wide.T)), whole[ids[:, 0]])
        assert_array_equal(seen(table.take(np.s_[2:5], out=given(np.zeros((3, 4), "f4")))), whole[2:5])
        assert_array_equal(table.take(there, out=np.zeros((3, 4), "f4")), whole[ids[:, 0]])
        assert isinstance(table[there], np.ndarray if like is None else type(LIKE))
        table.sync()
        values = numbered((4, 3), "f8")
        table.accumulate(there, given(values).T, np.subtract)
        table.accumulate(there, given(np.arange(4, dtype="i2")))
        np.add.at(whole, ids[:, 0], SIZE * (np.arange(4) - values.T))
        assert_holds(table, whole)
        if RANK == 0:
            table[given([1, 7, 1])] = given(values).T
            table[given(whole[:, 0] > 40)] = 5
            table.accumulate(given([2, 2]), given([[np.nan], [1]]), np.maximum)
        mask, whole[[1, 7, 1]] = whole[:, 0] > 40, values.T
        whole[mask], whole[2] = 5, np.nan
        assert_holds(table, whole)
        assert_array_equal(table.owner(there), table.owner(ids[:, 0]))


def test_an_array_in_host_memory_takes_gpu_values():
    with GlobalArray((1000, 16), "f4") as table:
        ids = given(np.arange(10))
        table.accumulate(ids, given(np.ones((10, 16), "f4")))
        table.sync()
        out = given(np.zeros((10, 16), "f4"))
        table.take(ids, out=out)
        assert (seen(out) == SIZE).all()


def test_operands_may_be_views_of_the_block():
    whole = np.arange(8 * SIZE)[::-1].copy()
    with filled(whole) as a:
        own = a.local_slice
        expected = seen(a[a.local])
        assert_array_equal(expected, whole[whole[own]])
        a.sync()
        mine = given(np.arange(own.start, own.stop)[::-1])
        a.accumulate(mine, a.local)
        assert_array_equal(seen(a.local), whole[own] + whole[own][::-1])
        a.local = whole[own]
        a.take(mine, out=a.local)
        assert_array_equal(seen(a.local), whole[own][::-1])
        a[own.start + 1 : own.stop] = a.local[:-1]
        assert_array_equal(seen(a.local)[1:], whole[own][::-1][:-1])
        assert_array_equal(seen(a.take(mine, out=mine)), seen(a.local)[::-1])


def test_tickets_are_drawn_in_order_and_locks_and_batches_hold():
    with GlobalArray(3, "i8", like=LIKE) as a:
        tickets = seen(a.fetch_op(given([2] * 20), 1))
        assert (np.diff(tickets) > 0).all()
        assert sorted(np.concatenate(WORLD.allgather(tickets))) == list(range(20 * SIZE))
        for index in (None, given([0])):
            with a.lock(index):
                a[0] = a[0] + 1
        with a.batch():
            a.accumulate(1, 5)
            a.accumulate(given([1]), given([2]))
        assert int(seen(a.wait_until(1, lambda value: value - 7 * SIZE + 1 if seen(value) == 7 * SIZE else False)))
        assert_holds(a, np.array([2, 7, 20]) * SIZE)


def test_reductions_and_files_keep_their_meaning(tmp_path):
    whole, path = numbered((7, 5)), WORLD.bcast(tmp_path / "a.npy")
    with filled(whole, ghosts=1) as a:
        assert_array_equal(seen(a.reduce(np.add, 0)), whole.sum(0), strict=True)
        assert seen(a.reduce(np.maximum)) == np.max(a) == np.take(a, 34) == 34
        a.save(path)
    assert_array_equal(np.load(path), whole, strict=True)
    assert_array_equal(seen(a.__class__.load(path, like=LIKE, grid=(1, 0))[...]), whole, strict=True)
    with GlobalArray.from_array(whole, ghosts=1, boundary=True, like=LIKE) as inner, GlobalArray((5, 3), "f8") as copy:
        copy[...] = inner
        assert_holds(copy, whole[1:-1, 1:-1].astype("f8"))


def test_mistakes_are_named_with_nothing_written():
    whole, ids = numbered((6, 2), "i4"), given([1, 5])
    with pytest.raises((TypeError, MPI.Exception), match="like must be"):
        GlobalArray(3, like=LIKE if RANK else [0])
    with pytest.raises((TypeError, MPI.Exception), match="has no"):
        GlobalArray(3, "U2", like=LIKE)
    with filled(whole) as a:
        for error, call in [
            (TypeError, lambda: a.take(ids, out=given(np.zeros((2, 2), "i8")))),
            (ValueError, lambda: a.take(ids, out=given(np.zeros((2, 3), "i4")))),
            (ValueError, lambda: a.accumulate(ids, given(np.zeros((3, 2), "i4")))),
            (ValueError, lambda: a.accumulate(ids, np.zeros((3, 2), "i4"))),
            (ValueError, lambda: a.__setitem__(ids, given(np.zeros(3, "i4")))),
            (TypeError, lambda: a.accumulate(ids, given([1.5]))),
            (OverflowError, lambda: a.accumulate(ids, given([1 << 40]), np.maximum)),
            (IndexError, lambda: a[given([1.0])]),
            (IndexError, lambda: a[ids, ids, ids]),
            (IndexError, lambda: a[ids, given([0, 1, 0])]),
            (IndexError, lambda: a[ids, 2]),
        ]:
            with pytest.raises(error):
                call()
        assert_holds(a, whole)
        local = a.local
    with pytest.raises(MPI.Exception, match="freed"):
        a[ids]
    assert_array_equal(seen(local), whole[a.local_slices])


@imitated
def test_accesses_follow_the_programs_kernels_on_any_stream():
    with GlobalArray(SIZE, "f8", like=LIKE) as a:
        own, one = given([RANK]), given([1.0])
        a[own]
        for step in range(1, 4):
            with gpu.Stream() as stream:
                stream.sleep()
                a.local = 10 * step
                a.accumulate(own, one)
                stream.sleep()
                a.accumulate(own, one)
            assert seen(a[own] if step % 2 else a[RANK]) == 10 * step + 2
            gpu.current_stream().sleep()
            a.local = -step
            assert_holds(a, np.full(SIZE, -step, "f8"))


@imitated
@direct
def test_ghosts_are_updated_while_the_stream_is_held():
    whole = numbered((4 * SIZE, 5), "f8")
    with filled(whole, ghosts=1, periodic=True) as a, gpu.Stream() as stream:
        a.update_ghosts()
        a.sync()
        with stream.held():
            for _ in range(5):
                a.local = a.padded[:-2, 2:]
                a.update_ghosts()
            WORLD.Barrier()
        rows = slice(a.local_slice.start, a.local_slice.stop + 2)
        assert_array_equal(seen(a.padded), np.pad(np.roll(whole, (5, -5), (0, 1)), 1, "wrap")[rows])


@imitated
def test_an_array_works_on_a_gpu_that_is_not_the_current_one():
    whole = numbered((4 * SIZE, 2))
    ids = given([0, -1])
    gpu.use_device(RANK + 1)
    try:
        with filled(whole, ghosts=1, periodic=True) as a:
            a.update_ghosts()
            rows, padded = a[ids], a.padded
    finally:
        gpu.call("cuCtxPopCurrent")
    assert_array_equal(seen(rows), whole[[0, -1]])
    assert_array_equal(seen(padded), np.pad(whole, 1, "wrap")[4 * RANK : 4 * RANK + 6])


@imitated
@pytest.mark.parametrize("end", ["free", "drop"])
def test_an_array_ends_with_work_under_way_and_leaves_no_memory(end):
    def count():
        gc.collect()
        with GlobalArray(1) as other:  # frees those that have been dropped
            other.sync()
        seen(LIKE)
        seen(LIKE)
        return gpu.stand_in("blocks", ~(1 << 3))  # all but pinned ones, which are kept for later

    before = count()
    a = filled(numbered((4 * SIZE, 2)), ghosts=1)
    a[given([0])]
    gpu.current_stream().sleep()
    a.update_ghosts()
    a.accumulate(given([0, -1]), 1)
    a.free() if end == "free" else None
    del a
    assert count() <= before


@pytest.mark.skipif(not IS_ON_GPU, reason="it is about GPUs")
def test_workers_are_refused():
    with GlobalArray(3, like=LIKE) as a, pytest.raises(MPI.Exception, match="worker"):
        a.reader()


@pytest.mark.skipif(IS_ON_GPU and not IS_DIRECT, reason="the route has no bearing on it")
def test_numba_takes_an_array_in_host_memory_and_refuses_one_on_a_gpu():
    import numba

    @numba.njit
    def add_own(a, ids):
        a.accumulate(0, a.local[-1])
        return a[ids]

    with filled(np.arange(2 * SIZE)) as a:
        if IS_ON_GPU:
            with pytest.raises(TypeError, match="on a GPU"):
                add_own(a, np.array([1]))
        else:
            assert add_own(a, np.array([1, -1])).tolist() == [1, 2 * SIZE - 1]
            a.sync()
            assert a[0] == SIZE**2


@pytest.mark.parametrize("example", ["embedding_table", "halo_exchange"])
def test_an_example_gets_the_answer_of_serial_numpy(example, monkeypatch):
    monkeypatch.setattr(sys, "argv", [example, "cupy" if NAME == "imitation" else os.environ["LIBRARY"]])
    runpy.run_path(TESTS.parent / "examples" / f"{example}.py", run_name="__main__")
