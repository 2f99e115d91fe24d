"""Threads without the GIL, beside Python's. These use no Numba, so that ThreadSanitizer can follow them."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.threads import in_threads
from support.windows import FLAVORS, WORLD, dynamic_over, expose, fails_with

import osc_rdma

THREADS = 8


def take_turns_in_python(win, rank, total, own, tickets, notifies):
    one, echo, wrong = np.ones(1, "i8"), np.zeros(1, "i8"), 0
    for turn in range(len(tickets)):
        win.Accumulate(one, rank, total)
        win.Rget_accumulate(one, tickets[turn : turn + 1], rank, total).Wait()
        (win.Put_notify if notifies else win.Put)(np.array([turn]), rank, own)
        win.Flush_all()
        win.Get(echo, rank, own)
        win.Flush(rank)
        wrong += echo[0] != turn
    return wrong


@pytest.mark.parametrize("notifies", [False, True], ids=["put", "notify"])
@pytest.mark.parametrize("flavor", FLAVORS)
def test_compiled_and_python_threads_keep_exact_totals_and_see_their_own_writes(caller, flavor, notifies):
    with expose(flavor, np.zeros(1 + THREADS, "i8")) as w:
        tickets = np.zeros((THREADS, w.scaled(300, 3)), "i8")
        w.win.Set_num_notify(1)

        def work(thread):
            take_turns = take_turns_in_python if thread < 2 else caller.take_turns
            return take_turns(w.win, w.right, w.at(w.right), w.at(w.right, 1 + thread), tickets[thread], notifies)

        with w.epoch():
            assert in_threads(THREADS, work) == [0] * THREADS
        assert len(np.unique(tickets)) == tickets.size
        assert w.settled()[0] == 2 * tickets.size
        assert w.win.Get_notify_value() == notifies * tickets.size


@pytest.mark.parametrize("flavor", ["allocate", "create", "dynamic"])
def test_another_threads_flush_completes_streams_that_fill_the_queue(caller, flavor):
    with expose(flavor, np.zeros(1, "i8")) as w:
        turns = w.scaled(20_000, 10)
        with w.epoch():
            in_threads(THREADS, lambda thread: caller.stream(w.win, thread % w.size, w.at(thread % w.size), turns))
        assert w.settled()[0] == w.size * turns * len(range(w.rank, THREADS, w.size))


@pytest.mark.parametrize("zeros", [np.zeros, osc_rdma.zeros], ids=["ordinary", "shareable"])
def test_threads_in_different_regions_go_on_while_others_are_detached(caller, zeros):
    pool = zeros(8 * (THREADS + 1), "i8")
    regions = pool.reshape(-1, 8)
    with dynamic_over(pool) as w:
        for region in regions[1:]:
            w.win.Attach(region)
        tickets = np.zeros((THREADS, w.scaled(200, 3)), "i8")

        def work(thread):
            for _ in range(0 if thread or w.slow else 300):
                w.win.Attach(regions[0])
                w.win.Detach(regions[0])
            total, own = w.at(w.right, 8 + 8 * thread), w.at(w.right, 9 + 8 * thread)
            return caller.take_turns(w.win, w.right, total, own, tickets[thread], False)

        WORLD.Barrier()
        with w.epoch():
            assert in_threads(THREADS, work) == [0] * THREADS
        assert_array_equal(tickets, np.broadcast_to(1 + 2 * np.arange(tickets.shape[1]), tickets.shape))
        assert_array_equal(w.settled()[8::8], 2 * tickets.shape[1])


@pytest.mark.parametrize("zeros", [np.zeros, osc_rdma.zeros], ids=["ordinary", "shareable"])
def test_a_region_that_was_found_last_and_then_detached_is_refused(caller, zeros):
    with dynamic_over(zeros(2, "i8")) as w:
        w.win.Attach(w.local)
        WORLD.Barrier()
        with w.epoch():
            caller.stream(w.win, w.right, w.at(w.right), 3)
        WORLD.Barrier()
        w.win.Detach(w.local)
        WORLD.Barrier()
        w.win.Lock_all()
        with fails_with(MPI.ERR_RMA_RANGE):
            caller.take_turns(w.win, w.right, w.at(w.right), w.at(w.right, 1), np.zeros(1, "i8"), False)
        w.win.Unlock_all()
        assert w.settled().tolist() == [3, 0]


def test_a_wait_does_not_read_the_memory_of_counters_that_are_replaced(caller):
    win = osc_rdma.Win.Allocate(8, comm=MPI.COMM_SELF)
    win.Set_num_notify(1)
    with ThreadPoolExecutor(1) as pool:
        for _ in range(100):
            win.Get_notify_value()
            has_begun = threading.Event()
            seen = pool.submit(caller.wait_for_notification, win, has_begun.set)
            has_begun.wait()
            win.Set_num_notify(1)
            successor = osc_rdma.empty(9, "i8")  # as large as the counters were
            successor[:] = 7
            win.Lock_all()
            win.Put_notify(np.zeros(1, "i8"), 0)
            win.Unlock_all()
            assert seen.result() == 1
            win.Reset_notify_value()
    win.Free()


@pytest.mark.parametrize("words", [1, 5000, 100_000])
@pytest.mark.parametrize("zeros", [np.zeros, osc_rdma.zeros], ids=["ordinary", "shareable"])
@pytest.mark.parametrize("is_dynamic", [False, True], ids=["create", "dynamic"])
def test_transfers_and_flushes_of_any_size_go_on_while_another_thread_holds_the_gil(caller, is_dynamic, zeros, words):
    """The regions but the first are new to the origin then."""
    regions, data, state = zeros((4, words + 1), "i8"), np.ones(words, "i8"), np.array([1, 0])
    win = osc_rdma.Win.Create_dynamic(comm=WORLD) if is_dynamic else osc_rdma.Win.Create(regions, comm=WORLD)
    for region in regions if is_dynamic else ():
        win.Attach(region)
    win.Set_num_notify(1)
    start = WORLD.allgather(MPI.Get_address(regions) * is_dynamic)[-1]
    places = start + np.arange(4) * regions.strides[0]
    if WORLD.rank == 0:
        win.Lock_all()
        # This connects the rings, which the first turns would not if `cma` took all of their transfers.
        win.Compare_and_swap(data[:1], data[:1], np.empty(1, "i8"), WORLD.size - 1, places[0])
        with ThreadPoolExecutor(1) as pool:
            moving = pool.submit(caller.keep_moving, win, WORLD.size - 1, places, data, state)
            is_warm = caller.watch_turns(state, 1, 3, 30, False)
            goes_on = caller.watch_turns(state, 4, 12, 10, True)
            caller.watch_turns(state, 0, 0, 0, False)
        win.Unlock_all()
        assert is_warm and goes_on and moving.result() is None
    turns = WORLD.bcast(state[1])
    if WORLD.rank == WORLD.size - 1:
        assert (regions[:, :-1] == 2).all() and win.Wait_notify(0, turns) == turns
    win.Free()


def test_a_large_get_is_whole_even_if_its_caller_has_had_to_take_the_gil_amid_it(caller):
    """Both ranks are busy, so a target's agent is often put off in a part that it has begun to copy."""
    result = np.zeros(1 << 19, "i8")
    with expose("create", np.ones_like(result)) as w, w.epoch():
        for _ in range(w.scaled(2000, 10) if "cma" in w.transports else 10):
            result[::4096] = 0
            caller.get(w.win, w.right, w.at(w.right), result)
            assert result[::4096].all()
