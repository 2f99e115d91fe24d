"""Rank 0's lock is granted to origins that are just giving up, and to one whose link has no room for the grant."""

import contextlib
import os
import signal
import time

import numpy as np
from mpi4py import MPI
from support.interrupt import AlarmError, alarm
from support.lock_words import assert_lock_words_are_clear, increment, keep_progressing_until, receive, waiting_here
from support.reporting import finish
from support.windows import expose, keep_progressing, locked, noise

ROUNDS = 300
PIECES, PIECE = 900, 16384  # fewer than a link's credits, and too small for a link of their own


def try_lock(w, kind, seconds):
    """Whether the lock came before an alarm."""
    taken, is_armed = [], True

    def interrupt():
        if is_armed:
            raise AlarmError

    with contextlib.suppress(AlarmError), alarm(interrupt, seconds):
        taken.extend(map(w.win.Lock, [0], [kind]))  # no handler can run between the call and the note of it
        is_armed = False
    return bool(taken)


def race_interrupts_with_grants(w):
    """A writer leaves an odd number for a moment, which no other holder may see."""
    chance, seen = np.random.default_rng(w.rank), np.zeros(1, "i8")
    written = interrupted = 0
    for _ in range(ROUNDS):
        kind = MPI.LOCK_SHARED if chance.random() < 0.3 else MPI.LOCK_EXCLUSIVE
        if not try_lock(w, kind, 10 ** chance.uniform(-4.5, -2.8)):
            interrupted += 1
            continue
        if kind == MPI.LOCK_EXCLUSIVE:
            assert increment(w, 0) % 2 == 0
            w.win.Flush(0)
            time.sleep(0.0001)
            assert increment(w, 0) % 2 == 1
            written += 2
        else:
            w.win.Get(seen, 0)
            w.win.Flush(0)
            assert seen[0] % 2 == 0
        w.win.Unlock(0)
    assert_lock_words_are_clear(w)
    assert w.comm.allreduce(interrupted) > 0
    assert w.comm.allreduce(written) == w.comm.bcast(w.settled()[0]) > 0


def grant_behind_unread_gets(w, other):
    """Rank 1 makes the gets in a signal handler, during its wait. Nobody reads their replies until that returns."""
    got = np.zeros((PIECES, PIECE), "u1")

    def fill_the_link(number, frame):
        for index, piece in enumerate(got):
            other.win.Get(piece, 0, index * PIECE)
        w.comm.send(None, 0)
        receive(w, 0)

    signal.signal(signal.SIGUSR1, fill_the_link)
    pids = w.comm.allgather(os.getpid())
    if w.rank == 0:
        with locked(w.win, 0):
            w.comm.send(None, 1)
            keep_progressing_until(lambda: waiting_here(w))
            os.kill(pids[1], signal.SIGUSR1)
            receive(w, 1)
            keep_progressing(0.1)
            w.local[0] = 7
        keep_progressing_until(lambda: not waiting_here(w))
        w.comm.send(None, 1)
    elif w.rank == 1:
        receive(w, 0)
        with locked(other.win, 0, MPI.LOCK_SHARED), locked(w.win, 0):
            assert increment(w, 0) == 7
        assert np.array_equal(got.ravel(), other.local)
    assert_lock_words_are_clear(w)


with expose("allocate", np.zeros(1, "i8")) as w, expose("create", noise(PIECES * PIECE)) as other:
    race_interrupts_with_grants(w)
    grant_behind_unread_gets(w, other)
finish()
