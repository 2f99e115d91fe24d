"""GlobalArray in Numba's functions, which must do what they do undecorated."""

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
def test_every_call_has_pythons_meaning(options, function):
    with GlobalArray((3, 3), "i4", **options) as a:
        if WORLD.rank == 0:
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


@numba.njit(parallel=True)
def histogram(a, bins):
    for turn in numba.prange(len(bins)):
        a.accumulate(bins[turn], 1)
        while True:
            seen = a[-1]
            if a.compare_swap(-1, seen, seen + 1) == seen:
                break


@numba.njit(parallel=True)
def write_and_read(a, place):
    """Numba would hoist the read, or drop the write, if it took the array for one of its own."""
    seen = np.zeros(1)
    for turn in numba.prange(1):
        a[place] = turn + 5
        seen[turn] = a[place]
        a[place] = turn + 6
    a[place] += 1
    return seen[0]


def test_accesses_in_prange_stay_where_they_are():
    with GlobalArray(WORLD.size) as a:
        assert (write_and_read(a, WORLD.rank), a[WORLD.rank]) == (5, 7)


def test_eight_threads_keep_exact_totals():
    bins = np.random.default_rng(0).integers(9, size=16 if is_slow() else 400)
    with GlobalArray(10, int) as a:
        histogram(a, bins)
        expected = WORLD.size * np.append(np.bincount(bins, minlength=9), len(bins))
        assert_array_equal(settled(a), expected[a.local_slice])


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda a: a[1:], "an index is 1 to 1 integers"),
        (lambda a: a.accumulate(0, 1.5), "same_kind"),
        (lambda a: a.accumulate(0, 1, np.subtract), "op must be"),
        (lambda a: a.accumulate(0, 1, MPI.NO_OP), "for fetch_op"),
    ],
)
def test_what_compiled_code_cannot_do_is_refused_when_it_is_compiled(function, text):
    with GlobalArray(4, int) as a, pytest.raises(TypingError, match=text):
        numba.njit(function)(a)
