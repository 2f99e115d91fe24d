"""GlobalArray against NumPy: its layout, reading and writing."""

import pickle
import re

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.arrays import SPLITS, is_slow, settled, spread
from support.windows import WORLD, fails_with

from osc_rdma import GlobalArray

CUBE = np.arange(11 * 4 * 3).reshape(11, 4, 3)
S = np.s_
INDICES = [
    *(0, 10, -1, -11, np.int8(4), np.array(5), True, False, None, ..., ()),
    *(S[:], S[2:9], S[5:5], S[9:2], S[-4:], S[3:100], S[::3], S[::-1], S[8:1:-2], S[:: 10**30]),
    *([], [3], [10, 0, -1, 3, 3], [[1, 2], [2, 9]], range(2, 7), np.zeros((0, 2), int), np.array([7, 1, 7], np.uint8)),
    *(np.array([9, -2, 0, 9, 5])[::2], np.array([[0, 10], [-11, 4]]).T, np.array([8, 2], ">i4")),
    *(np.arange(11) % 3 == 0, CUBE % 5 == 0, CUBE[..., 0] > 60, np.zeros(11, bool), S[:, CUBE[0] % 2 == 0]),
    *(S[3, 2], S[3, 2, -1], S[:, 1], S[..., 1], S[2:8, 1:3], S[::-2, ::2, 1:], S[:, :, ::-1], S[:, 4:], S[4, None, 1:]),
    *(S[[9, 1, 9], 1:3], S[[9, 1, 9], [0, -1, 0]], S[:, [3, 0]], S[1:, :, [2, 2]], S[[0, 8], :, [1, 2]]),
    *(S[2, :, [1, 0]], S[:, 2, [1, 0]], S[:, [1, 2], ..., [0, 1]], S[:, [1, 2], None, [0, 1]], S[1:4, True, [0, 2]]),
    S[:, :, [0, 1], True],
    np.ix_([10, 2], [3, 1, 0], [2, 0]),
]
BAD_INDICES = [
    *(11, -12, 10**30, [0, 11], np.array([0, -12]), np.array([2**63 - 1]), np.array([-(2**63)]), S[0, 4], S[:, [4]]),
    *(1.0, "x", np.array([1.0]), np.ones(10, bool), S[0, 0, 0, 0], S[..., ...], S[[0, 1], [0, 1, 2]], S[::0], S[0.5:]),
]


@pytest.fixture(params=SPLITS)
def split(request):
    return request.param


@pytest.mark.parametrize("rows", [0, 1, 7, 64])
def test_rows_are_split_as_numpy_splits_them(rows):
    parts = np.array_split(np.arange(rows), WORLD.size)
    with GlobalArray((rows, 2), np.float32) as a:
        assert (a.shape, a.dtype, a.ndim, a.size, len(a)) == ((rows, 2), np.float32, 2, 2 * rows, rows)
        assert_array_equal(np.arange(rows)[a.local_slice], parts[WORLD.rank])
        assert_array_equal(a.local, np.zeros((len(parts[WORLD.rank]), 2), np.float32), strict=True)
        assert_array_equal(a.owner(np.arange(rows)), np.repeat(range(WORLD.size), list(map(len, parts))))
        assert a[np.zeros(0, int)].shape == (0, 2)


def test_owner_skips_ranks_that_own_nothing():
    with spread(CUBE, "last") as a:
        assert a.owner(0) == a.owner(-1) == WORLD.size - 1
        assert type(a.owner(0)) is int
        assert_array_equal(a.owner([[0, -3]]), [[WORLD.size - 1] * 2])
        with pytest.raises(IndexError, match="index 11 is out of bounds"):
            a.owner(11)


def test_reading_has_numpys_meaning(split):
    with spread(CUBE, split) as a:
        for index in INDICES[SPLITS.index(split) :: 3] if is_slow() else INDICES:
            assert_array_equal(a[index], CUBE[index], err_msg=repr(index), strict=True)
        assert type(a[1, 2, 0]) is type(CUBE[1, 2, 0])
        assert_array_equal(np.asarray(a), CUBE)
        assert_array_equal(list(a), CUBE)


def test_random_indices_read_or_fail_as_in_numpy():
    rng, whole = np.random.default_rng(0), np.arange(120).reshape(5, 4, 1, 6)
    entries = [0, -1, 3, None, ..., True, [0], [-1, 0], [[0], [2]], [True, False, True, True], np.eye(4, 1, dtype=bool)]
    entries += [S[:], S[:], S[1:], S[:2], S[2:3], S[::-1], S[1::2]]
    with spread(whole, "uneven") as a:
        for _ in range(50 if is_slow() else 1000):
            index = tuple(entries[each] for each in rng.integers(len(entries), size=rng.integers(1, 6)))
            try:
                expected = whole[index]
            except IndexError as error:
                with pytest.raises(IndexError, match=re.escape(str(error))):
                    a[index]
            else:
                assert_array_equal(a[index], expected, err_msg=repr(index), strict=True)


def test_writing_has_numpys_meaning(split):
    expected = CUBE.copy()
    with spread(CUBE, split) as a:
        for turn, index in enumerate(INDICES[SPLITS.index(split) :: 3] if is_slow() else INDICES):
            shape = expected[index].shape
            fresh = 1000 * turn + np.arange(np.prod(shape, dtype=int)).reshape(shape)
            row = np.arange(shape[-1]) + 0.5 if shape else 3
            for values in (fresh,) if is_slow() else (row, -turn, fresh):
                expected[index] = values
                if WORLD.rank == turn % WORLD.size:
                    a[index] = values
                assert_array_equal(settled(a), expected[a.local_slice], err_msg=repr(index))


def test_bad_indices_raise_numpys_errors_and_write_nothing():
    with spread(CUBE, "even") as a:
        for index in BAD_INDICES:
            with pytest.raises((IndexError, ValueError, TypeError)) as numpys:
                CUBE[index]
            for use in (a.__getitem__, a.take_async, lambda i: a.__setitem__(i, 0), lambda i: a.accumulate(i, 1)):
                with pytest.raises(numpys.type):
                    use(index)
        with pytest.raises(IndexError, match="index -12 is out of bounds for axis 0 with size 11"):
            a[np.append(np.zeros(100_000, int), -12)] = -1
        with pytest.raises(ValueError, match="broadcast"):
            a[[1, 2]] = np.zeros((3, 4, 3))
        assert_array_equal(settled(a), CUBE[a.local_slice])


@pytest.mark.parametrize("row_shape", [(), (3,)])
def test_the_last_of_many_repeated_indices_wins(split, row_shape):
    rng = np.random.default_rng(1)
    expected = np.zeros((500 if is_slow() else 50_000, *row_shape))
    index = rng.integers(-len(expected), len(expected), 40_000)
    values = rng.random((len(index), *row_shape))
    expected[index] = values
    with spread(np.zeros_like(expected), split) as a:
        if WORLD.rank == 0:
            a[index] = values
        assert_array_equal(settled(a), expected[a.local_slice])
        some = index[: 300 if is_slow() else None]
        assert_array_equal(a[some], expected[some])


@pytest.mark.filterwarnings("error:Out of bound index")
@pytest.mark.parametrize("width", [0, 1, 1000, 70_001])
def test_rows_of_any_width_move_whole(width):
    whole = np.random.default_rng(2).integers(256, size=(6, width), dtype=np.uint8)
    index = np.array([5, 0, 3, 5])
    with spread(whole, "uneven") as a:
        assert_array_equal(a[index], whole[index], strict=True)
        with pytest.raises((IndexError, DeprecationWarning)) as numpy_says:  # before 2.3, it only warns of empty rows
            whole[index + 1]
        with pytest.raises(numpy_says.type):
            a[index + 1]
        a.sync()
        whole[index] = whole[1:5].copy()
        if WORLD.rank == 0:
            a[index] = a[1:5]
        assert_array_equal(settled(a), whole[a.local_slice])


@pytest.mark.parametrize("dtype", ["?", "f2", ">i4", "c16", "U3", "M8[s]", "i1,f8"])
def test_any_plain_dtype_is_stored(dtype):
    whole = np.arange(9).astype(dtype)
    with spread(whole, "even") as a:
        assert_array_equal(a[[8, 0, 4]], whole[[8, 0, 4]], strict=True)
        a.sync()
        whole[[1, 7]] = whole[4]
        if WORLD.rank == 0:
            a[[1, 7]] = a[4]
        assert_array_equal(settled(a), whole[a.local_slice], strict=True)


def test_values_and_indices_may_be_views_of_the_array():
    count = 300 if is_slow() else 40_000
    whole = np.random.default_rng(3).permutation(count)
    with spread(whole, "last") as a:
        if WORLD.rank == WORLD.size - 1:
            a[::-1] = a.local
            a[a.local] = np.arange(count)
        assert_array_equal(settled(a), np.argsort(whole[::-1])[a.local_slice])


def test_writes_to_local_are_seen_after_sync():
    with GlobalArray(3 * WORLD.size, int) as a:
        for turn in range(5):
            a.local[:] = turn + WORLD.rank
            a.sync()
            assert_array_equal(a[:], turn + np.repeat(range(WORLD.size), 3))
            a.sync()


def test_fetches_overlap_and_end_in_any_order():
    with spread(CUBE, "uneven") as a:
        fetches = [a.take_async(index) for index in INDICES]
        for index, fetch in reversed(list(zip(INDICES, fetches, strict=True))):
            assert_array_equal(fetch.wait(), CUBE[index], strict=True)
        index = np.array([10, 0, 5])
        late = a.take_async(index)
        index[:] = 1
        a.take_async(index)  # dropped, with its result
    assert_array_equal(late.wait(), CUBE[[10, 0, 5]])


def test_from_local_copies():
    part = np.full(2, WORLD.rank)
    with GlobalArray.from_local(part) as a:
        part[:] = -1
        assert_array_equal(a[:], np.repeat(range(WORLD.size), 2))


def test_an_array_may_span_some_ranks_and_outlive_their_communicator():
    half = WORLD.Split(WORLD.rank % 2)
    with GlobalArray.from_local([WORLD.rank], half) as a:
        half.Free()
        assert_array_equal(a[:], range(WORLD.rank % 2, WORLD.size, 2))


def test_a_freed_array_refuses_use_and_its_views_stay_valid():
    with spread(CUBE, "even") as a:
        local, rows = a.local, a.local_slice
        assert repr(a).startswith("<GlobalArray shape=(11, 4, 3) dtype=int64")
        assert f"rows {rows.start}:{rows.stop} on rank {WORLD.rank} of {WORLD.size}" in repr(a)
        with pytest.raises(TypeError, match="cannot be pickled"):
            pickle.dumps(a)
    a.free()
    assert "freed" in repr(a)
    assert_array_equal(local, CUBE[rows])
    for use in (lambda: a[0], lambda: a.accumulate([0], 1), lambda: a.local, a.sync, a.lock().__enter__):
        with fails_with(MPI.ERR_WIN, "the array has been freed"):
            use()


@pytest.mark.parametrize(
    ("shape", "dtype", "error", "text"),
    [(-1, "f8", ValueError, "negative"), ((), "f8", ValueError, "axis"), (3, object, TypeError, "objects")],
)
def test_a_bad_argument_on_one_rank_fails_on_all(shape, dtype, error, text):
    with pytest.raises(error if WORLD.rank == 0 else MPI.Exception, match=text):
        GlobalArray(*((shape, dtype) if WORLD.rank == 0 else (3, "f8")))


def test_an_array_that_no_host_can_hold_fails_on_all():
    with fails_with(MPI.ERR_NO_MEM):
        GlobalArray(1 << 55, np.uint8)


@pytest.mark.skipif(WORLD.size < 2, reason="needs ranks that disagree")
def test_ranks_must_agree_on_shape_and_dtype():
    with pytest.raises(ValueError, match=re.escape("rank 1 has ((6,)")):
        GlobalArray(5 + WORLD.rank)
    with pytest.raises(ValueError, match="float32"):
        GlobalArray.from_local(np.zeros(2, "f4" if WORLD.rank else "f8"))
