"""Who goes first among those who wait for a lock, who may pass them, and what the counts do at their limits."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from mpi4py import MPI
from support.interrupt import assert_interruptible
from support.lock_words import (
    ARRIVALS,
    DEPARTURES,
    HOST_LOCK,
    LOCK,
    STATE,
    assert_lock_words_are_clear,
    increment,
    keep_progressing_until,
    receive,
    waiting_here,
    words_of,
)
from support.threads import needs_threads
from support.windows import WORLD, expose, keep_progressing, locked, noise

needs_peer = pytest.mark.skipif(WORLD.size < 2, reason="needs two ranks")
needs_three = pytest.mark.skipif(WORLD.size < 3, reason="needs a holder and two ranks that wait")

WRITER_MARK = 1 << 55


@contextlib.contextmanager
def holding(win, kind, target=0):
    if kind == "all":
        win.Lock_all()
        yield
        win.Unlock_all()
    else:
        with locked(win, target, MPI.LOCK_SHARED if kind == "shared" else MPI.LOCK_EXCLUSIVE):
            yield


@pytest.mark.parametrize("tickets", [0, (1 << 31) - 2, (1 << 32) - 2], ids=["new", "signs turn", "counts wrap"])
def test_all_kinds_of_lock_exclude_each_other_under_contention(flavor, tickets):
    """A writer leaves an odd number in its target for a moment, which no other holder may see."""
    with expose(flavor, np.zeros(1, "i8")) as w:
        assert_lock_words_are_clear(w)
        for lock_word in (LOCK, HOST_LOCK):
            words_of(w)[[lock_word + ARRIVALS, lock_word + DEPARTURES]] = tickets << 32 | tickets
        w.comm.Barrier()
        chance, written, seen = np.random.default_rng(w.rank), np.zeros(w.size, "i8"), np.zeros(1, "i8")
        for _ in range(w.scaled(300, 12)):
            kind, target = chance.choice(["exclusive", "shared", "all"]), chance.choice([0, w.size - 1])
            with holding(w.win, kind, target):
                if kind == "exclusive":
                    assert increment(w, target) % 2 == 0
                    w.win.Flush(target)
                    keep_progressing(0.0001)
                    assert increment(w, target) % 2 == 1
                    written[target] += 2
                else:
                    w.win.Get(seen, target, w.at(target))
                    w.win.Flush(target)
                    assert seen[0] % 2 == 0
        assert w.settled()[0] == sum(w.comm.allgather(written))[w.rank]
        assert_lock_words_are_clear(w)


@needs_three
@pytest.mark.parametrize(
    "kinds",
    [("exclusive", "exclusive", "exclusive"), ("exclusive", "shared", "exclusive"), ("shared", "exclusive", "shared")],
    ids="-".join,
)
def test_waiters_get_a_lock_in_the_order_of_their_coming(kinds):
    with expose("allocate", np.zeros(1, "i8")) as w:
        assert_lock_words_are_clear(w)
        waiters = range(min(w.size - 1, len(kinds)), 0, -1)
        if w.rank == 0:
            with locked(w.win, 0):
                for place, waiter in enumerate(waiters):
                    w.comm.send(place, waiter)
                    keep_progressing_until(lambda place=place: waiting_here(w, [LOCK]) > place)
        elif w.rank in waiters:
            place = receive(w, 0)
            with holding(w.win, kinds[place]):
                assert increment(w, 0) == place
        assert_lock_words_are_clear(w)


@needs_three
@pytest.mark.parametrize("late", ["shared", "all"])
@pytest.mark.parametrize("marks", [0, 511], ids=["alone", "as the count of marks wraps"])
def test_a_reader_queues_behind_a_waiting_writer(late, marks):
    with expose("allocate", np.zeros(1, "i8")) as w:
        assert_lock_words_are_clear(w)
        if w.rank == 0:
            words = words_of(w)
            with holding(w.win, "shared"):
                words[LOCK + STATE] += np.uint64(marks * WRITER_MARK)
                w.comm.send(None, 1)
                keep_progressing_until(lambda: waiting_here(w, [LOCK]) and words[LOCK + STATE] >= WRITER_MARK)
                keep_progressing(0.05)  # for its ticket at the host lock
                before = waiting_here(w)
                w.comm.send(None, 2)
                keep_progressing_until(lambda: waiting_here(w) > before or w.comm.Iprobe(2))
            assert receive(w, 2) == 1
        elif w.rank == 1:
            receive(w, 0)
            with locked(w.win, 0):
                increment(w, 0)
        elif w.rank == 2:
            receive(w, 0)
            with holding(w.win, late):
                w.comm.send(increment(w, 0), 0)
        w.comm.Barrier()


@needs_peer
def test_a_holder_takes_many_more_locks_past_a_lock_all_that_waits_for_it():
    """Were it to defer ever longer at each one, it would never finish."""
    with expose("allocate", np.zeros(1, "i8")) as w:
        assert_lock_words_are_clear(w)
        rounds = w.scaled(200, 40)
        if w.rank == 0:
            with locked(w.win, 1):
                w.comm.send(None, 1)
                keep_progressing_until(lambda: waiting_here(w))
                for _ in range(rounds):
                    with locked(w.win, 0):
                        increment(w, 0)
        elif w.rank == 1:
            receive(w, 0)
            with w.epoch():
                assert increment(w, 0) == rounds
        assert_lock_words_are_clear(w)


@needs_three
@pytest.mark.parametrize(
    ("held", "waiting", "late"), [("exclusive", "all", "exclusive"), ("shared", "exclusive", "all")]
)
def test_a_rank_that_the_holder_waits_for_passes_a_waiter(held, waiting, late):
    with expose("allocate", np.zeros(1, "i8")) as w:
        assert_lock_words_are_clear(w)
        if w.rank == 0:
            with holding(w.win, held, 1 if waiting == "all" else 0):
                w.comm.send(None, 1)
                keep_progressing_until(lambda: waiting_here(w))
                w.comm.send(None, 2)
                receive(w, 2)
        elif w.rank < 3:
            receive(w, 0)
            with holding(w.win, waiting if w.rank == 1 else late):
                assert increment(w, 0) == 2 - w.rank
            if w.rank == 2:
                w.comm.send(None, 0)
        assert_lock_words_are_clear(w)


@needs_three
def test_a_reader_gets_an_exclusive_lock_past_a_lock_all_that_waits_for_its_writer():
    with expose("allocate", np.zeros(1, "i8")) as w:
        if w.rank == 0:
            w.win.Lock(1, MPI.LOCK_SHARED)
        w.comm.Barrier()
        keep_progressing({0: 0.2, 2: 0.1}.get(w.rank, 0))
        if w.rank == 0:
            with locked(w.win, 2):
                w.win.Put(np.ones(1, "i8"), 2)
            w.win.Unlock(1)
        elif w.rank == 1:
            with locked(w.win, 1):
                pass
        elif w.rank == 2:
            with w.epoch():
                pass
        assert w.settled()[0] == (w.rank == 2)


@needs_three
def test_a_ring_that_reads_both_neighbours_and_writes_itself_finishes():
    with expose("allocate", np.zeros(1, "i8")) as w:
        rounds = w.scaled(150, 10)
        for _ in range(rounds):
            with holding(w.win, "shared", w.left):
                keep_progressing(0.0001)
                with holding(w.win, "shared", w.right):
                    pass
            with locked(w.win, w.rank):
                increment(w, w.rank)
        assert w.settled()[0] == rounds


@needs_three
@pytest.mark.parametrize(("busy", "waiting"), [("exclusive", "all"), ("shared", "exclusive"), ("all", "exclusive")])
def test_a_waiter_is_not_starved_by_holders_who_overlap_and_may_pass(busy, waiting):
    """The others hold a lock of another window throughout, and go on until the waiter has written to their targets."""
    with expose("allocate", np.zeros(1, "i8")) as w, expose("allocate", np.zeros(1)) as other:
        if w.rank == 0:
            keep_progressing(0.05)
            with holding(w.win, waiting):
                for target in range(w.size) if waiting == "all" else [0]:
                    increment(w, target)
        else:
            target, written = w.rank if busy == "exclusive" else 0, np.zeros(1, "i8")
            with holding(other.win, "shared"):
                while not written[0]:
                    with holding(w.win, busy, target):
                        keep_progressing(0.007 + 0.003 * w.rank)
                        w.win.Get(written, target, w.at(target))
        assert w.settled()[0] == (waiting == "all" or w.rank == 0)


@needs_peer
def test_an_interrupted_wait_leaves_no_trace():
    with expose("allocate", np.zeros(1)) as w:
        last = w.size - 1
        if w.rank == last:
            with locked(w.win, last):
                w.comm.send(None, 0)
                receive(w, 0)
        elif w.rank == 0:
            receive(w, last)
            assert_interruptible(w.win.Lock, last)
            assert_interruptible(w.win.Lock, last, MPI.LOCK_SHARED)
            assert_interruptible(w.win.Lock_all)
            w.comm.send(None, last)
        assert_lock_words_are_clear(w)


@needs_threads
def test_threads_lock_different_targets_at_once():
    with expose("allocate", np.zeros(1, "i8")) as w:
        rounds = w.scaled(60, 3)

        def count_at(target):
            for _ in range(rounds):
                with locked(w.win, target):
                    increment(w, target)

        threads = [threading.Thread(target=count_at, args=(target,)) for target in range(w.size)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert w.settled()[0] == rounds * w.size
        assert_lock_words_are_clear(w)


@needs_peer
@needs_threads
def test_a_thread_that_waits_for_a_lock_holds_up_no_other_thread_at_that_target():
    sent = noise(1 << 20)
    with expose("allocate", np.zeros(1, "i8")) as w, expose("create", np.zeros_like(sent)) as other:
        assert_lock_words_are_clear(w)

        def wait_for_the_lock():
            with locked(w.win, 0):
                return increment(w, 0)

        if w.rank == 0:
            with locked(w.win, 0):
                w.comm.send(None, 1)
                keep_progressing_until(lambda: waiting_here(w))
                w.comm.send(None, 1)
                receive(w, 1)
                w.local[0] = 7
        elif w.rank == 1:
            receive(w, 0)
            with ThreadPoolExecutor(1) as pool:
                waiter = pool.submit(wait_for_the_lock)
                receive(w, 0)
                for size in (8, 4096, sent.size):
                    got = np.zeros(size, "u1")
                    with locked(other.win, 0):
                        other.win.Put(sent[-size:], 0)
                    with locked(other.win, 0, MPI.LOCK_SHARED):
                        other.win.Get(got, 0)
                    assert np.array_equal(got, sent[-size:])
                w.comm.send(None, 0)
            assert waiter.result() == 7
        assert_lock_words_are_clear(w)
