"""Looks at the lock words of a window from `expose`, and at who waits there."""

import numpy as np

from support.windows import keep_progressing

# The two lock words of a control block, and the fields of each.
LOCK, HOST_LOCK = 8, 16
STATE, ARRIVALS, DEPARTURES = range(3)


def words_of(w):
    return np.frombuffer(w.win._core.domain.memory.control, "u8")


def waiting_here(w, lock_words=(LOCK, HOST_LOCK)):
    """How many tickets are out at this rank's lock words."""
    words = words_of(w)
    tickets = [(int(words[each + ARRIVALS]) - int(words[each + DEPARTURES])) % (1 << 64) for each in lock_words]
    return sum(sum(divmod(count, 1 << 32)) for count in tickets)


def keep_progressing_until(condition):
    while not condition():
        keep_progressing(0.001)


def receive(w, source):
    """Unlike a blocking receive, this leaves the processor to the others."""
    keep_progressing_until(lambda: w.comm.Iprobe(source))
    return w.comm.recv(source=source)


def increment(w, target):
    """Not atomic, so it needs the lock. Return the old value."""
    value = np.zeros(1, "i8")
    w.win.Get(value, target, w.at(target))
    w.win.Flush(target)
    w.win.Put(value + 1, target, w.at(target))
    return int(value[0])


def assert_lock_words_are_clear(w):
    """Collective. Releases may still be on their way; one that is missing ends the test at its time limit."""
    w.comm.Barrier()
    words = words_of(w)
    keep_progressing_until(lambda: not (words[LOCK + STATE] or words[HOST_LOCK + STATE] or waiting_here(w)))
    w.comm.Barrier()
