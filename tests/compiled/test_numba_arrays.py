"""GlobalArray in Numba's functions, which must do what they do undecorated."""

import contextlib
import warnings
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
from mpi4py import MPI
from numba.core.errors import TypingError
from numpy.testing import assert_array_equal
from support.arrays import is_slow, settled
from support.windows import WORLD, fails_with

from osc_rdma import GlobalArray


@numba.njit(nogil=True)
def every_call(a):
    last = len(a) - 1
    a[0] = 2
    a[last] = np.arange(a.shape[1])
    a[1, -1] = 7.5
    a.accumulate((last, 1), 10)
    a.accumulate(0, np.array([1, 5, 3]), np.maximum)
    elements = a[-1, 1], a.fetch_op((1, 2), 3, MPI.PROD), a.compare_swap((1, 0), 0, 4), a.compare_swap((1, 0), 0, 5)
    return elements, a[0], a.fetch_op(last, 1), a.compare_swap(0, 2, np.array([6, 7, 8]))


@pytest.mark.parametrize("options", [{}, {"grid": (1, 0)}, {"ghosts": (1, 0)}, {"ghosts": 1}], ids=str)
@pytest.mark.parametrize("function", [every_call, every_call.py_func], ids=["compiled", "plain"])
@pytest.mark.parametrize("is_batched", [False, True])
def test_every_call_has_pythons_meaning(options, function, is_batched):
    with GlobalArray((3, 3), "i4", **options) as a:
        if WORLD.rank == 0:
            with a.batch() if is_batched else contextlib.nullcontext():
                elements, *rows = function(a)
            assert elements == (11, 7, 0, 4)
            assert_array_equal(np.array(rows), np.array([[2, 5, 3], [0, 11, 2], [2, 5, 3]], "i4"), strict=True)
        assert_array_equal(settled(a), np.array([[6, 5, 3], [4, 0, 21], [1, 12, 3]])[a.local_slices])
        assert np.count_nonzero(a.padded) == np.count_nonzero(a.local)


@numba.njit
def least(a, index, value):
    old = a.fetch_op(index, value, np.minimum)
    return old, a[index]


def test_a_minimum_keeps_a_nan():
    with GlobalArray(WORLD.size) as a:
        assert least(a, WORLD.rank, -1.0) == (0, -1)
        assert_array_equal(least(a, WORLD.rank, np.nan), [-1, np.nan])


def test_an_error_is_pythons():
    with GlobalArray(4) as a:
        for index in (4, -5):
            with pytest.raises(IndexError, match=f"index {index} is out of bounds"):
                least(a, index, 1.0)
    with fails_with(MPI.ERR_WIN, "freed"):
        least(a, 0, 1.0)


def test_an_array_that_is_kept_past_its_call_is_refused():
    @numba.njit
    def elements(a):
        yield a[0]

    with GlobalArray(4) as a, pytest.raises(RuntimeError, match="only during the call"):
        next(elements(a))


def test_an_array_that_was_never_given_is_refused():
    @numba.njit
    def unset(a, is_set):
        if is_set:
            b = a
        return b[0]

    with GlobalArray(4) as a:
        with pytest.raises(RuntimeError, match="only during the call"):
            unset(a, False)
        with pytest.raises(TypingError, match="not a global"):
            numba.njit(lambda: a[0])()


def test_a_write_that_the_function_never_reads_is_kept():
    @numba.njit
    def mark(arrays):
        places = [2 * place for place in range(2)]
        for a in arrays:
            a[places[0]] = 1

    with GlobalArray(2, comm=MPI.COMM_SELF) as a:
        mark((a, a))
        assert a[:].tolist() == [1, 0]


@numba.njit(nogil=True)
def or_else(a, first, second):
    try:
        return a[first]
    except Exception:
        pass
    return a[second] + 1


def test_try_catches_an_error_and_not_the_next():
    with GlobalArray(4) as a:
        assert (or_else(a, 0, 1), or_else(a, 9, 1)) == (0, 1)
        with pytest.raises(IndexError, match="index 8 "):
            or_else(a, 9, 8)


@numba.njit(fastmath=True)
def write(a, index, values):
    a[index] = values


@numba.njit
def update(a, index, values):
    return a.fetch_op(index, values, np.minimum)


@numba.njit
def swap(a, index, expected, values):
    return a.compare_swap(index, expected, values)


def outcome(function, dtype, shape, index, *operands):
    """What the call returns or raises, and what it leaves in an array of fives."""
    with GlobalArray(shape, dtype, comm=MPI.COMM_SELF) as a, warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        a[...] = 5
        try:
            result = np.asarray(function(a, index, *operands)).tolist()
        except (OverflowError, ValueError) as error:
            result = repr(error)
        return result, a[...].tolist()


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("i1", [127, 128, -128, -129, 127.9, 128.0, -128.9, -129.0, np.nan, np.inf]),
        ("i8", [2**63, 2.0**63, -(2.0**63), np.nextafter(2.0**63, 0), np.nan]),
        ("u8", [-1, 2**63 - 1, -0.5, -1.0, 2.0**63, 2.0**64, np.int8(-1)]),
    ],
)
def test_a_number_is_written_or_refused_as_numpy_does(dtype, values):
    for value in values:
        expected = np.full(2, 5, dtype)
        try:
            result = expected.__setitem__(1, value)
        except (OverflowError, ValueError) as error:
            result = repr(error)
        assert outcome(write, dtype, 2, 1, value) == (result, expected.tolist()), value


@pytest.mark.parametrize(
    ("function", "shape", "cases"),
    [
        (write, (2, 2), [[255], [256], [np.array([1, 300])], [np.array([1.5, -1.5])], [np.array([np.nan])]]),
        (update, 2, [[0], [255], [256], [-1]]),
        (update, (2, 2), [[np.array([0, 255])], [np.array([0, 256])], [np.array([-1])]]),
        (swap, 2, [[5, 255], [5, 256], [256 + 5, 1], [-1, 1]]),
    ],
)
def test_an_operand_that_does_not_fit_means_what_it_does_undecorated(function, shape, cases):
    for operands in cases:
        assert outcome(function, "u1", shape, 1, *operands) == outcome(function.py_func, "u1", shape, 1, *operands)


def test_a_huge_unsigned_index_does_not_count_from_the_end():
    assert outcome(write, "i8", 2, np.uint64(1), 7) == (None, [5, 7])
    error, left = outcome(write, "i8", 2, np.uint64(2**64 - 1), 7)
    assert (error.partition("(")[0], left) == ("OverflowError", [5, 5])


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda a: a[1:], "an index is 1 to 1 integers"),
        (lambda a: a.accumulate(0, 1.5), "same_kind"),
        (lambda a: a.accumulate(0, 1, np.divide), "op must be"),
        (lambda a: a[np.zeros(1)], "arrays of integers"),
        (lambda a: a.accumulate(0, 1, MPI.NO_OP), "for fetch_op"),
    ],
)
def test_what_compiled_code_cannot_do_is_refused_when_it_is_compiled(function, text):
    with GlobalArray(4, int) as a, pytest.raises(TypingError, match=text):
        numba.njit(function)(a)


@numba.njit(nogil=True)
def with_index_arrays(a, rows):
    a[rows] = np.arange(3)
    a.accumulate((rows, 1), 10)
    a.accumulate((rows.reshape(-1, 1), np.arange(2)), 1, np.subtract)
    a.accumulate((0, 0), 3, np.subtract)
    a.accumulate(-1, np.arange(3), np.subtract)
    swapped = a.compare_swap((rows[::2], 2), 2, np.array([7, 8]))
    return a.fetch_op((0, rows % 3), 1), swapped, a[rows[::-1]], a.owner((rows, 2)), a.owner((-1, -1))


@pytest.mark.parametrize("options", [{}, {"grid": (1, 0), "ghosts": 1}], ids=str)
def test_index_arrays_and_owners_mean_what_they_do_undecorated(options):
    outcomes = []
    for function in (with_index_arrays, with_index_arrays.py_func):
        with GlobalArray((5, 3), "i2", **options) as a:
            if WORLD.rank == 0:
                outcomes.append([np.asarray(each).tolist() for each in function(a, np.array([4, 0, 4], "u1"))])
                assert a[:].tolist() == [[-3, 12, 2], [0] * 3, [0] * 3, [0] * 3, [-2, 18, 0]]
                with pytest.raises(IndexError, match="index 5 is out of bounds"):
                    function(a, np.array([0, 5], "u1"))
    assert outcomes[:1] == outcomes[1:]


@numba.njit(nogil=True)
def number_own_rows(arrays):
    for a in arrays:
        local, rows = a.local, [row for row in range(a.local_slice.start, a.local_slices[0].stop)]  # noqa: C416
        for place in range(len(rows)):
            local[place, 0] = rows[place] + a.owner(rows[place])
    return arrays[0].local


def test_local_is_the_block_and_outlives_the_array():
    with GlobalArray((7, 2), int, ghosts=1) as a:
        local, rows = number_own_rows((a, a)), np.arange(7)[a.local_slice]
        assert_array_equal(settled(a)[:, 0], rows + WORLD.rank)
    assert_array_equal(local[:, 0], rows + WORLD.rank)
    with fails_with(MPI.ERR_WIN, "freed"):
        number_own_rows((a, a))


@numba.njit(nogil=True)
def mixed_writes(a, places, rounds):
    """Each round's writes are many enough to be buffered."""
    for _ in range(rounds):
        for turn, place in enumerate(places):
            a[place] = turn
        for place in places:
            a.accumulate(place, 3)
        for place in places[:20]:
            a.accumulate(place, 2, np.multiply)
            a.accumulate(place, 1, np.subtract)
    for place in places:
        a.accumulate(place, 1)
    return a[places[-1]], a.local.sum()


def test_a_batch_keeps_the_order_and_its_reads_see_all():
    places = np.random.default_rng(0).integers(-50, 50, 600 if is_slow() else 40_000)
    with GlobalArray(50, int) as a, GlobalArray(50, int, MPI.COMM_SELF) as unbatched:
        if WORLD.rank == 0:
            last, _ = mixed_writes(unbatched, places, 2)
            with a.batch():
                assert mixed_writes(a, places, 2) == (last, unbatched[a.local_slice].sum())
            assert_array_equal(a[:], unbatched[:])


@numba.njit(nogil=True)
def count_up(a, count):
    for turn in range(count):
        a.accumulate(turn % len(a), 1)


def test_threads_lose_nothing_while_batches_begin_and_end():
    count = 100 if is_slow() else 20_000

    def work(_):
        for _ in range(5):
            with a.batch():
                count_up(a, count)
            count_up(a, 10)
            a.take(0)

    with GlobalArray(10, int) as a, ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
        assert (settled(a) == 15 * (count // 10 + 1) * WORLD.size).all()


def test_a_bad_index_in_a_batch_raises_at_once_and_keeps_the_earlier_writes():
    with GlobalArray(4, int) as a:
        with pytest.raises(IndexError, match="index 4 "), a.batch():
            count_up(a, 1000)
            write(a, 4, 1)
        assert (settled(a) == 250 * WORLD.size).all()


@numba.njit(parallel=True)
def fill_then_count(a, count):
    for place in numba.prange(len(a)):
        a[place] = 1
    for turn in numba.prange(count):
        a.accumulate(turn % len(a), 1)
    a[0] = -1
    return a[1]


def test_a_batch_keeps_the_order_of_parallel_loops():
    with GlobalArray(500, int) as a:
        if WORLD.rank == 0:
            with a.batch():
                assert fill_then_count(a, 200_000) == 401
            assert a[:].tolist() == [-1, *[401] * 499]
