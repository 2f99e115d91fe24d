"""Windows in Numba's functions, which must do what they do undecorated."""

import gc
import sys
import threading

import numba
import numpy as np
import pytest
from mpi4py import MPI
from numba.core.errors import TypingError
from numpy.testing import assert_array_equal
from support.arrays import is_slow
from support.threads import in_threads
from support.windows import WORLD, expose, fails_with, hinted

from osc_rdma import Win

RIGHT = (WORLD.rank + 1) % WORLD.size


@numba.njit(nogil=True)
def every_call(win, rank, at, step):
    """On eight words of the target's, from the displacement `at`, with `step` from one to the next."""
    seen, one, old = np.zeros(8, np.int64), np.ones(1, np.int64), np.zeros(1, np.int64)
    win.Lock(rank)
    win.Put(np.arange(10, 18), rank, at)
    win.Flush(rank)
    win.Accumulate(np.array([5, 6]), rank, at + step)
    win.Accumulate(np.array([3]), target_rank=rank, target=at + 3 * step, op=MPI.PROD)
    win.Fetch_and_op(one, seen[:1], rank, at + 4 * step)
    win.Fetch_and_op(one, seen[1:2], rank, at + 4 * step, MPI.REPLACE)
    win.Fetch_and_op(one, seen[2:3], rank, at + 5 * step, MPI.NO_OP)
    win.Flush_local(rank)
    win.Compare_and_swap(one, seen[2:3], old, rank, at + 5 * step)
    win.Compare_and_swap(one, one, seen[3:4], rank, at + 6 * step)
    win.Unlock(rank)
    win.Lock(rank, MPI.LOCK_SHARED, MPI.MODE_NOCHECK)
    win.Get(seen[4:6], rank, at)
    win.Flush_local_all()
    win.Unlock(rank)
    win.Lock_all()
    win.Get(seen[6:].reshape(1, 2), rank, at + 2 * step)
    win.Put(one, MPI.PROC_NULL)
    win.Sync()
    win.Flush_all()
    win.Unlock_all()
    return seen, old[0]


@pytest.mark.parametrize("flavor", ["allocate", "create", "dynamic"])
@pytest.mark.parametrize("function", [every_call, every_call.py_func], ids=["compiled", "plain"])
def test_every_call_has_pythons_meaning(flavor, function):
    with expose(flavor, np.zeros(8, "i8")) as w:
        seen, old = function(w.win, RIGHT, w.at(RIGHT), w.at(RIGHT, 1) - w.at(RIGHT))
        assert (seen.tolist(), old) == ([14, 15, 15, 16, 10, 16, 18, 39], 15)
        assert w.settled().tolist() == [10, 16, 18, 39, 1, 1, 16, 17]


def test_a_native_window_of_ours_works_too():
    with hinted(osc_rdma_native="true") as info:
        win = Win.Allocate(64, 8, info, WORLD)
    if isinstance(win, Win):
        assert every_call(win, RIGHT, 0, 1)[1] == 15
    WORLD.Barrier()
    win.Free()


@numba.njit
def pass_on(win, value, rank):
    win.Lock_all()
    win.Put_notify(np.array([value]), rank, notification_idx=1)
    counts = win.Wait_notify(1), win.Get_notify_value(1), win.Reset_notify_value(1), win.Get_notify_value(1)
    echo = np.zeros(1)
    win.Get_notify(echo, rank)
    win.Wait_notify()
    win.Unlock_all()
    return counts, echo[0]


def test_notified_access():
    with expose("allocate", np.zeros(1)) as w:
        w.win.Set_num_notify(2)
        assert pass_on(w.win, 0.5 + WORLD.rank, RIGHT) == ((1, 1, 1, 0), 0.5 + WORLD.rank)


@numba.njit(nogil=True)
def notify_and_take(win, rank, index, turns):
    taken = least = 0
    value = np.ones(1)
    for _ in range(turns):
        win.Put_notify(value, rank, 0, index)
        found = win.Reset_notify_value(0)
        taken, least = taken + found, min(least, found)
    return taken, least


def test_each_notification_is_taken_by_one_thread():
    """One of the threads is Python's."""
    with expose("allocate", np.zeros(1)) as w:
        w.win.Set_num_notify(1)
        turns = [w.scaled(20_000, 5), *[w.scaled(500_000, 5)] * 3]
        takers = [notify_and_take.py_func, *[notify_and_take] * 3]
        with w.epoch():
            taken, least = zip(*in_threads(4, lambda n: takers[n](w.win, w.rank, 0, turns[n])), strict=True)
        assert (min(least), sum(taken) + w.win.Get_notify_value()) == (0, sum(turns))


def test_an_integer_that_does_not_fit_is_refused():
    with expose("allocate", np.zeros(1)) as w:
        w.win.Set_num_notify(1)
        with w.epoch():
            with fails_with(MPI.ERR_ARG, "none with index"):
                notify_and_take(w.win, RIGHT, -(2**63), 1)
            with pytest.raises(OverflowError):
                notify_and_take(w.win, np.int64(MPI.PROC_NULL).astype("u8"), 0, 1)
        assert not w.settled().any()


@numba.njit(parallel=True)
def count_in_threads(win, ranks, turns, last):
    tickets = np.empty(turns, np.int64)
    for turn in numba.prange(turns):
        one = np.ones(1, np.int64)
        win.Accumulate(one, turn % ranks, last if turn == turns - 1 else 0)
        win.Fetch_and_op(one, tickets[turn : turn + 1], 0, 8)
        win.Flush(0)
    return tickets


@numba.njit(nogil=True)
def count(win, rank, turns):
    one = np.ones(1, np.int64)
    for _ in range(turns):
        win.Accumulate(one, rank)


@pytest.mark.parametrize("flavor", ["allocate", "create"])
def test_eight_threads_of_prange_keep_exact_totals(flavor):
    turns = WORLD.size * (20 if is_slow() else 2000)
    assert numba.get_num_threads() == 8
    with expose(flavor, np.zeros(2, "i8")) as w:
        w.win.Lock_all()
        tickets = count_in_threads(w.win, WORLD.size, turns, 0)
        w.win.Unlock_all()
        assert_array_equal(np.sort(WORLD.allgather(tickets), axis=None), np.arange(WORLD.size * turns))
        assert w.settled()[0] == turns


def test_python_threads_and_compiled_ones_keep_exact_totals_under_an_exclusive_lock():
    turns, one = 50 if is_slow() else 300_000, np.ones(1, "i8")
    with expose("allocate", np.zeros(1, "i8")) as w:
        w.win.Lock(w.rank)
        count(w.win, w.rank, 0)
        threads = [threading.Thread(target=count, args=(w.win, w.rank, 5 * turns)) for _ in range(7)]
        for thread in threads:
            thread.start()
        for _ in range(turns):
            w.win.Accumulate(one, w.rank)
        for thread in threads:
            thread.join()
        w.win.Unlock(w.rank)
        assert w.settled()[0] == 36 * turns


@numba.njit(nogil=True)
def put_two(win, values, rank, disp):
    win.Put(values, rank, disp)
    win.Put(values, rank, 0)
    win.Flush(rank)


def test_an_error_is_pythons_and_ends_the_function():
    values = np.ones(1, "i8")
    with expose("allocate", np.zeros(2, "i8")) as w:
        with fails_with(MPI.ERR_RMA_SYNC, f"Put from rank {w.rank}: no epoch"):
            put_two(w.win, values, RIGHT, 0)
        w.win.Lock_all()
        for disp in (9, -1, 1 << 62):
            with fails_with(MPI.ERR_RMA_RANGE):
                put_two(w.win, values, RIGHT, disp)
        with fails_with(MPI.ERR_RANK):
            put_two(w.win, values, w.size, 0)
        with pytest.raises(OverflowError):
            put_two(w.win, values, 1 << 32, 0)
        with pytest.raises(ValueError, match="not contiguous"):
            put_two(w.win, np.ones(4, "i8")[::2], RIGHT, 0)
        with pytest.raises(ValueError, match="single element"):
            numba.njit(lambda win, values: win.Fetch_and_op(values, values[:0], 0))(w.win, values)
        w.win.Unlock_all()
        assert not w.settled().any()
        gc.collect()
        references = sys.getrefcount(w.win)
        with fails_with(MPI.ERR_RMA_SYNC):
            put_two(w.win, values, RIGHT, 0)
        gc.collect()
        references -= sys.getrefcount(w.win)
        assert references == 0  # the handle has ended
    with fails_with(MPI.ERR_WIN):
        put_two(w.win, values, RIGHT, 0)


def test_an_error_in_a_thread_of_prange_is_raised():
    with expose("allocate", np.zeros(2, "i8")) as w:
        w.win.Lock_all()
        with fails_with(MPI.ERR_RMA_RANGE, "outside"):
            count_in_threads(w.win, WORLD.size, 16, 16)
        w.win.Unlock_all()


@numba.njit
def put_temporaries(win, rank, words):
    for part in range(4):
        win.Put(np.full(words, part + 1), rank, 8 * part * words)
        np.full(words, -1)  # which would take the last one's memory


def test_a_temporary_lasts_until_its_transfer_is_complete():
    words = 1000 if is_slow() else 300_000
    with expose("create", np.zeros(4 * words, "i8")) as w:
        w.win.Lock_all()
        put_temporaries(w.win, RIGHT, words)
        w.win.Unlock_all()
        assert_array_equal(w.settled(), np.repeat([1, 2, 3, 4], words))


FROZEN = np.zeros(1)


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda win: win.Put(1.0, 0), "a buffer is a NumPy array"),
        (lambda win: win.Get(FROZEN, 0), "read-only"),
        (lambda win: win.Put(FROZEN, 0, (0, 1)), "a target is a displacement"),
        (lambda win: win.Put_notify(FROZEN, 0, 0, np.nan), "index must be an integer"),
        (lambda win: win.Fetch_and_op(FROZEN, np.zeros(1, np.int64), 0), "one type of number"),
        (lambda win: win.Accumulate(FROZEN, 0, 0, MPI.MINLOC), "op must be"),
    ],
)
def test_what_compiled_code_cannot_do_is_refused_when_it_is_compiled(function, text):
    with pytest.raises(TypingError, match=text):
        numba.njit(function)(Win())
