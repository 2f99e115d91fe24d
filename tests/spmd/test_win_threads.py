"""Threads may share a window, and a blocked call lets the others run."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.testing import assert_array_equal
from support.threads import in_threads, needs_threads
from support.windows import WORLD, expose, group_of, keep_progressing, locked

pytestmark = needs_threads
THREADS = 3


def test_each_threads_flush_completes_its_own_operations(flavor):
    with expose(flavor, np.zeros(1 + THREADS, "i8")) as w:
        rounds, one = w.scaled(100, 3), np.ones(1, "i8")

        def work(thread):
            tickets, echo = np.zeros((rounds, 1), "i8"), np.zeros(1, "i8")
            for turn, ticket in enumerate(tickets):
                value = np.array([1000 * thread + turn])
                w.win.Fetch_and_op(one, ticket, 0, w.at(0))
                w.win.Put(value, w.right, w.at(w.right, 1 + thread))
                w.win.Flush_all()
                w.win.Get(echo, w.right, w.at(w.right, 1 + thread))
                w.win.Flush(w.right)
                assert echo[0] == value[0]
            return tickets

        with w.epoch():
            drawn = in_threads(THREADS, work)
        assert_array_equal(np.sort(w.comm.allgather(drawn), axis=None), np.arange(rounds * THREADS * w.size))


def test_threads_accumulate_atomically_under_one_exclusive_lock(flavor):
    with expose(flavor, np.zeros(100_000)) as w:
        rounds, ones = w.scaled(10, 2), np.ones(w.scaled(100_000, 1000))

        def work(_thread):
            for _ in range(rounds):
                w.win.Accumulate(ones, w.right, w.at(w.right))
                w.win.Accumulate(ones[:1], w.right, w.at(w.right))

        with locked(w.win, w.right):
            in_threads(THREADS, work)
        ones[0] = 2
        assert_array_equal(w.settled()[: ones.size], rounds * THREADS * ones)


def test_threads_may_lock_different_targets():
    with expose("create", np.zeros(1, "i8")) as w:
        rounds, one = w.scaled(30, 2), np.ones(1, "i8")

        def work(target):
            for _ in range(rounds):
                with locked(w.win, target):
                    w.win.Accumulate(one, target)

        in_threads(w.size, work)
        assert_array_equal(w.settled(), rounds * w.size)


def test_a_blocked_wait_lets_another_thread_end_it():
    with expose("allocate", np.zeros(1, "i8")) as w, group_of(WORLD, [w.rank]) as itself, ThreadPoolExecutor(1) as pool:
        value = np.array([4])
        w.win.Post(itself)
        waiting = pool.submit(w.win.Wait)
        keep_progressing(0.02)
        assert not waiting.done()
        w.win.Start(itself)
        w.win.Put(value, w.rank)
        w.win.Complete()
        assert waiting.result() is True
        assert w.local[0] == 4
