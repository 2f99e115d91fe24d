"""GlobalArray's grids, halos, large accesses, and the calls beside indexing."""

import math
import operator
import weakref

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.arrays import is_slow, settled
from support.blocks import Blocks
from support.windows import WORLD, fails_with

from osc_rdma import GlobalArray

S = np.s_
PLANE = Blocks((9, 8), "i8", (0, 0), (1, 2), (True, False))


def test_blocks_are_cut_as_numpy_splits_and_go_to_the_ranks_in_c_order():
    with GlobalArray((7, 2, 11), grid=(0, 1, 0), ghosts=(1, 0, 2)) as a:
        assert math.prod(a.grid) == WORLD.size
        place = np.unravel_index(WORLD.rank, a.grid)
        for length, parts, part, own in zip(a.shape, a.grid, place, a.local_slices, strict=True):
            assert_array_equal(np.arange(length)[own], np.array_split(np.arange(length), parts)[part])
        assert a.local_slice == a.local_slices[0]
        assert a.padded.shape == tuple(np.add(a.local.shape, (2, 0, 4)))
        a.local[...] = WORLD.rank
        a.sync()
        for index in (..., S[6, 1, -1], S[[0, 6], :, [10, 0]], S[::-2, 0, 3:], a[:] > 0):
            assert_array_equal(a.owner(index if index is not ... else S[:, :, :]), a[index])
        assert type(a.owner((6, 1, -1))) is int


def test_a_chosen_grid_cuts_the_longest_axes():
    with GlobalArray((3, 600), grid=(0, 0)) as wide, GlobalArray((600, 3, 900), grid=(0,)) as rows:
        assert (wide.grid, rows.grid) == ((1, WORLD.size), (WORLD.size, 1, 1))
        assert (f"block [0:3, {wide.local_slices[1].start}:" in repr(wide)) == (WORLD.size > 1)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"grid": (WORLD.size + 1, 0)}, ValueError, "one block for each"),
        ({"grid": (0, 1, 1)}, ValueError, "at most 2"),
        ({"grid": (-1, -WORLD.size)}, ValueError, "negative"),
        ({"ghosts": -1}, ValueError, "negative"),
        ({"ghosts": (1, 1, 1)}, ValueError, "each of the 2 axes"),
        ({"ghosts": 1.5}, TypeError, "integer"),
        ({"periodic": "no"}, TypeError, "booleans"),
    ],
)
def test_a_bad_grid_or_halo_on_one_rank_fails_on_all(options, error, text):
    with pytest.raises(error if WORLD.rank == 0 else MPI.Exception, match=text):
        GlobalArray((4, 4), **(options if WORLD.rank == 0 else {}))


@pytest.mark.skipif(WORLD.size < 2, reason="needs ranks that disagree")
def test_ranks_must_agree_on_the_halo():
    with pytest.raises(ValueError, match="must be the same on all ranks"):
        GlobalArray(8, ghosts=WORLD.rank)


@pytest.mark.parametrize("options", [{"ghosts": 1 << 40, "periodic": True}, {"ghosts": 1 << 62}])
def test_a_halo_that_no_host_can_hold_is_refused_at_once(options):
    with fails_with(MPI.ERR_NO_MEM):
        GlobalArray((4, 4), **options)


def test_a_halo_that_wraps_too_often_is_refused():
    with pytest.raises(ValueError, match="200001 periodic images"):
        GlobalArray(1, ghosts=100_000, periodic=True)


def test_joined_rows_may_have_a_halo():
    with GlobalArray.from_local(np.full(WORLD.rank + 1, WORLD.rank), ghosts=1, periodic=True) as a:
        a.update_ghosts()
        assert a.padded[[0, -1]].tolist() == [(WORLD.rank - 1) % WORLD.size, (WORLD.rank + 1) % WORLD.size]


def test_an_update_without_a_halo_does_nothing():
    with GlobalArray(4) as a:
        a.update_ghosts()
        assert a.update_ghosts_async().test()
        assert a.padded.shape == a.local.shape
    for use in (a.update_ghosts, a.update_ghosts_async, a.stats, a.reader, lambda: a.padded):
        with fails_with(MPI.ERR_WIN, "freed"):
            use()


@pytest.mark.parametrize("width", [10, 5000, 300_000])
def test_many_updates_in_a_row_never_mix(width):
    with GlobalArray((WORLD.size, width), "i4", ghosts=(1, 0), periodic=True) as a:
        for step in range(4 if is_slow() or width > 5000 else 1200):
            a.local[...] = step * WORLD.size + WORLD.rank
            a.update_ghosts_async() if step % 3 == 1 else a.update_ghosts()
            if step % 3 != 1:
                expected = step * WORLD.size + np.arange(WORLD.rank - 1, WORLD.rank + 2) % WORLD.size
                assert (a.padded == expected[:, None]).all()


def test_large_faces_with_corners_arrive_whether_ranks_block_or_not():
    form = Blocks((2 * WORLD.size + 1, 9, 700), "f8", (0, 0, 1), (2, 1, 3), True)
    with form.filled(form.whole()) as a:
        window = tuple(slice(s.start, s.stop + 2 * w) for s, w in zip(a.local_slices, form.ghosts, strict=True))
        for step in range(8):
            a.local[...] = form.whole(step)[a.local_slices]
            a.update_ghosts() if step >> WORLD.rank % 3 & 1 else a.update_ghosts_async().wait()
            assert_array_equal(a.padded, np.pad(form.whole(step), [(w, w) for w in form.ghosts], "wrap")[window])


@pytest.mark.skipif(WORLD.size < 3, reason="needs a rank that is no neighbour")
@pytest.mark.parametrize("width", [1, 5000])
@pytest.mark.parametrize(("early", "late"), [(0, 2), (2, 0)])
def test_an_update_waits_only_for_neighbours(width, early, late):
    with GlobalArray((WORLD.size, width), int, ghosts=(1, 0)) as a:
        a.local[...] = 1 + WORLD.rank
        if WORLD.rank == late:
            WORLD.recv(source=early)
        a.update_ghosts()
        if WORLD.rank == early:
            WORLD.send(None, late)
            assert a.padded[:, -1].tolist() == [early, early + 1, (early + 2) % (WORLD.size + 1)]


@pytest.mark.unchecked("all ranks write the same box")
def test_a_box_is_one_transfer_for_each_owner_that_it_touches():
    def operations():
        return sum(each["operations"] for each in a.stats().values())

    with GlobalArray((60, 60, 4), grid=(0, 0), ghosts=1) as a:
        before = operations()
        a[1:-1, 1:-1, ::2]
        assert operations() - before == WORLD.size
        a[2:5, 3:6] = 1
        assert operations() - before == WORLD.size + 1


@pytest.mark.parametrize("shape", [(700_001,), (1100, 641)])
def test_accesses_of_many_slabs_have_numpys_meaning(shape):
    if is_slow():
        pytest.skip("too slow here")
    form, rng = Blocks(shape, "i8", (0,) * len(shape), 1, False), np.random.default_rng(0)
    expected = form.whole()
    picks = tuple(rng.integers(-length, length, 300_000, "i4") for length in shape)
    mask = expected % 3 > 0
    with form.filled(expected) as a:
        for turn, index in enumerate([S[:], S[::-1], picks, mask, S[..., mask[(0,) * (len(shape) - 1)]]]):
            if WORLD.rank == turn % WORLD.size:
                assert_array_equal(a[index], expected[index], strict=True)
            values = 7 if turn == 0 else rng.integers(100, size=expected[index].shape, dtype="i2")
            expected[index] = values
            if WORLD.rank == turn % WORLD.size:
                a[index] = values
            assert_array_equal(settled(a), expected[a.local_slices])


def test_a_late_mistake_in_a_large_write_writes_nothing():
    with GlobalArray(600_000, int) as a:
        with pytest.raises(ValueError, match="invalid literal"):
            a[:] = np.append(np.full(599_999, "1"), "x")
        with pytest.raises(IndexError, match="index 600000 is out of bounds"):
            a[np.arange(600_001, dtype="i4")] = 1
        with pytest.raises(IndexError, match="boolean index did not match"):
            a[np.ones(600_001, bool)] = 1
        assert not settled(a).any()


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i8", "f2", "f8", "c8", "G"])
def test_single_elements_convert_as_in_numpy(dtype):
    expected = np.zeros((2 * WORLD.size, 3), dtype)
    with GlobalArray(expected.shape, dtype, ghosts=1) as a:
        for turn, value in enumerate([3, 2.75, True, expected.dtype.type(1), np.int8(5), 0]):
            index = (np.int16(-1 - turn % 2), turn % 3)
            expected[index] = value
            if WORLD.rank == 0:
                a[index] = value
                assert_array_equal(a[index], expected[index], strict=True)
                assert type(a[index]) is expected.dtype.type
        assert_array_equal(settled(a), expected[a.local_slices])


def test_a_scalar_that_does_not_fit_is_refused_as_in_numpy():
    with GlobalArray(4, "i8") as a:
        for use in (
            lambda: a.__setitem__(0, 1 << 70),
            lambda: a.fetch_op(0, 1 << 70),
            lambda: a.compare_swap(0, 0, 1 << 63),
        ):
            with pytest.raises((OverflowError, TypeError)):
                use()
        with pytest.raises(IndexError):
            a[np.timedelta64(1, "s")]
        assert not settled(a).any()


@pytest.mark.parametrize("compare", [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge])
def test_a_comparison_is_refused(compare):
    with GlobalArray(4) as a:
        for left, right in [(a, 0), (0.5, a), (a, [0] * 4), (a, np.zeros(4)), (a.reader(), np.True_)]:
            with pytest.raises(TypeError, match="cannot be compared"):
                compare(left, right)


def test_containers_find_an_array_and_the_equality_of_two_is_a_mask():
    with GlobalArray(4, int) as a, GlobalArray(4, int) as b:
        assert ({a: 1}[a], [None, b, a].index(a), a in weakref.WeakSet([a]), bool(a != b)) == (1, 2, True, True)
        if WORLD.rank == 0:
            b[1] = 1
            a[a == b] = 5
            assert a[:].tolist() == [5, 0, 5, 5]


def test_take_fills_any_array_of_the_right_form():
    whole = PLANE.whole()
    with PLANE.filled(whole) as a:
        for index in (S[2:7, 1:], np.array([8, 0, 8]), S[3, 4], S[[1, 2], [7, 0]], S[:0]):
            shape = np.shape(whole[index])
            for out in (np.empty(shape, int), np.empty((*shape, 2), int)[..., 0]):
                assert a.take(index, out=out) is out
                assert_array_equal(out, whole[index])
            assert_array_equal(a.take(index), whole[index], strict=True)
        rows = np.array([8, 7, 6])
        assert_array_equal(a.take((rows, 0), out=rows), whole[[8, 7, 6], 0])
        out = np.zeros((2, 8), int)
        for index, given, error in [
            (S[:3], out, ValueError),
            (S[:2], out.astype("f8"), TypeError),
            (S[:2], np.broadcast_to(out, out.shape), ValueError),
            (S[:2], out.tolist(), TypeError),
            (np.array([0, 9]), out, IndexError),
        ]:
            with pytest.raises(error):
                a.take(index, given)
        assert not out.any()


def test_take_may_fill_the_arrays_own_block():
    count = 300 if is_slow() else 400_000
    with GlobalArray.from_local(np.arange(count if WORLD.rank == 0 else 0)) as a:
        if WORLD.rank == 0:
            assert_array_equal(a.take(S[::-1], out=a.local), np.arange(count)[::-1])


def test_writes_that_overlap_end_by_wait_test_or_sync_and_have_copied_their_values():
    count = 20_000
    with GlobalArray((3, WORLD.size, count), int, grid=(1, 1, 0)) as a:
        values = np.arange(count)
        pending = [a.put_async(S[0, WORLD.rank], values), a.accumulate_async(S[1, 0], values)]
        a.put_async(S[2, WORLD.rank], values)
        values[:] = -1
        assert pending[0].wait() is None
        assert_array_equal(a[0, WORLD.rank], np.arange(count))
        while not pending[1].test():
            pass
        assert (a.fetch_op(S[1, 0], 0) >= np.arange(count)).all()  # other ranks may still be adding
        a.sync()
        fetch = a.take_async(S[1:, 0])
        while not fetch.test():
            pass
        assert_array_equal(fetch.wait(), np.outer([WORLD.size, 1], np.arange(count)))
        a.sync()
        late = a.accumulate_async(S[0], 1)
    assert late.test()
    late.wait()


def test_operators_work_in_place_on_the_views():
    with GlobalArray(2 * WORLD.size, int, ghosts=1) as a:
        view = a.padded
        a.local += 1
        a.padded *= 3
        assert view.tolist() == [0, 3, 3, 0]
        a.local = [4, 5]
        assert view.tolist() == [0, 4, 5, 0]
