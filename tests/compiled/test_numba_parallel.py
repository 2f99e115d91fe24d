"""`parallel=True` must change neither what a function with a window or an array gives, nor what it raises."""

import numba
import numpy as np
import pytest
from mpi4py import MPI
from numba import prange
from numba.extending import register_jitable
from numpy.testing import assert_array_equal
from support.arrays import is_slow, settled
from support.windows import WORLD, expose

from osc_rdma import GlobalArray

TURNS = 16


def own_array(shape=TURNS):
    return GlobalArray(shape, int, comm=MPI.COMM_SELF)


@numba.njit(parallel=True)
def histogram(a, bins):
    for turn in prange(len(bins)):
        a.accumulate(bins[turn], 1)
        while True:
            seen = a[-1]
            if a.compare_swap(-1, seen, seen + 1) == seen:
                break


def test_eight_threads_keep_exact_totals():
    bins = np.random.default_rng(0).integers(9, size=16 if is_slow() else 400)
    with GlobalArray(10, int) as a:
        histogram(a, bins)
        expected = WORLD.size * np.append(np.bincount(bins, minlength=9), len(bins))
        assert_array_equal(settled(a), expected[a.local_slice])


@register_jitable
def first(arrays):
    return arrays[0]


@numba.njit
def count(a, place):
    a.fetch_op(place, 1)


def loops_in_a_row(arrays, alias, n):
    before, after = np.zeros(n, np.int64), np.zeros(n, np.int64)
    for turn in prange(n):
        before[turn] = alias[n - 1 - turn]
    for turn in prange(n):
        count(arrays[0], turn % 2)
    for turn in prange(n):
        after[turn] = alias[turn % 2]
    return before, after


def statements_between_loops(arrays, alias, n):
    seen = np.zeros(n, np.int64)
    for turn in prange(n):
        first(arrays)[turn] = 1
    first(arrays)[0] = 2
    for turn in prange(n):
        seen[turn] = alias[0]
    return seen


def a_write_and_a_read(arrays, alias, n):
    seen = np.zeros(1)
    for turn in prange(1):
        alias[n - 1] = turn + 5
        seen[turn] = arrays[0][n - 1]
        alias[n - 1] = turn + 6
    return seen


def negative_numbers(arrays, alias, n):
    for turn in prange(n):
        alias[-turn] = -turn
    return 0


@pytest.mark.parametrize("function", [loops_in_a_row, statements_between_loops, a_write_and_a_read, negative_numbers])
def test_accesses_keep_their_order_and_meaning(function):
    with own_array() as a, own_array() as plain:
        assert_array_equal(numba.njit(parallel=True)(function)((a,), a, TURNS), function((plain,), plain, TURNS))
        assert_array_equal(a[:], plain[:])


@numba.njit(parallel=True)
def read_buffers(win, rank, at, fetched, own):
    seen = np.zeros(2, np.int64)
    for _ in prange(1):
        win.Get(fetched, rank, at)
        win.Flush(rank)
        seen[0] = fetched[0]
    for _ in prange(1):
        before = own[0]
        win.Accumulate(fetched, rank, at)
        win.Flush(rank)
        win.Sync()
        seen[1] = own[0] - before
    return seen


def test_a_buffer_and_the_windows_memory_are_read_after_the_flush():
    with expose("allocate", np.full(1, 7)) as w, w.epoch():
        own = np.frombuffer(w.win.tomemory(), int)
        assert read_buffers(w.win, w.rank, w.at(w.rank), np.zeros(1, int), own).tolist() == [7, 7]


@numba.njit
def length_of(lengths, turn):
    if lengths[turn] < 0:
        raise LookupError("the program's own")
    return lengths[turn]


@numba.njit(parallel=True)
def write_rows(a, places, lengths, ended):
    for turn in prange(len(places)):
        a[places[turn]] = np.ones(length_of(lengths, turn), np.int64)
    ended[0] = True


@pytest.mark.parametrize("bad", [0, 7, TURNS - 1])
@pytest.mark.parametrize(("place", "length", "error"), [(99, 3, IndexError), (0, 2, ValueError), (0, -1, LookupError)])
def test_the_earliest_error_of_any_thread_ends_the_function(bad, place, length, error):
    places, lengths, ended = np.arange(TURNS), np.full(TURNS, 3), np.zeros(1, bool)
    places[bad + 3 :] = 100
    places[bad], lengths[bad] = place, length
    with own_array((TURNS, 3)) as a:
        with pytest.raises(error) as caught:
            write_rows(a, places, lengths, ended)
        assert caught.type is error
        assert "100" not in str(caught.value)
        assert (a[:bad].all(), a[bad].any(), ended[0]) == (True, False, False)


def test_try_catches_the_error_of_a_thread():
    @numba.njit
    def write_or_mark(a, places, lengths, ended):
        try:
            write_rows(a, places, lengths, ended)
        except Exception:
            a[0, 0] = -1

    with own_array((TURNS, 3)) as a:
        write_or_mark(a, np.arange(TURNS) + 1, np.full(TURNS, 3), np.zeros(1, bool))
        assert a[0, 0] == -1


@numba.njit(parallel=True)
def wait_for_turn_0(a, win, place):
    for turn in prange(3):
        if turn == 0:
            a[place] = 1
        elif turn == 1:
            while not a[0]:
                pass
        else:
            win.Wait_notify()


def test_threads_that_wait_for_one_that_has_failed_are_ended():
    with own_array() as a, expose("allocate", np.zeros(1)) as w:
        w.win.Set_num_notify(1)
        with pytest.raises(IndexError, match="index 99 "):
            wait_for_turn_0(a, w.win, 99)
