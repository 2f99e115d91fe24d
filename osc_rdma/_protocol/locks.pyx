"""Window locks: ticket locks, so first come is first served, in two words each.

Each rank has a reader-writer lock. `Lock_all` takes none of those. Instead rank 0 has a gate that admits either any
number of `Lock_all` holders or any number of processes with exclusive locks, so `Lock_all` costs the same at any size.

A process that holds a shared lock must not queue at the gate: it could wait behind a `Lock_all` that waits for a
writer that waits for that shared lock. It takes a shortcut, which only waits for `Lock_all` holders that are inside.
"""

import contextlib
import functools
import operator
import threading

cimport cython

from osc_rdma._memory.control cimport Queue
from osc_rdma._protocol.peers cimport CLOSED, EXCLUSIVE, UNLOCKING, finish_and_signal, peer_of
from osc_rdma._protocol.words cimport layout, offset_of, read, signal
from osc_rdma._system cimport atomics
from osc_rdma._system.wait cimport ANYONE
from osc_rdma._transports.endpoint cimport Atomic

from mpi4py import MPI

from osc_rdma._system.wait import until

cdef enum:  # kinds of ticket
    LOW     # counts in the low half, and waits for earlier high tickets: readers; at the gate, `Lock_all`
    HIGH    # counts in the high half, and waits for earlier low tickets: at the gate, exclusive locks
    ALONE   # counts in the high half, and waits for all earlier tickets: writers

# The low count must never carry into the high one. It is compared modulo FOLD, and set back by that on the way up.
cdef i64 ONE_HIGH = <i64>1 << 32, FOLD = 1 << 30
cdef i64 LOCK = offset_of(&layout().lock), GATE = offset_of(&layout().gate), SHORTCUT = offset_of(&layout().shortcut)
cdef i64 COMPLETIONS = offset_of(&layout().lock.completions) - LOCK


cdef inline i64 step_of(int kind) noexcept:
    return 1 if kind == LOW else ONE_HIGH


cdef inline i64 mask_of(int kind) noexcept:
    return (0 if kind == HIGH else -ONE_HIGH) | (0 if kind == LOW else FOLD - 1)


cdef inline bint must_fold(int kind, i64 ticket) noexcept:
    return kind == LOW and ticket & (ONE_HIGH - 1) == 2 * FOLD


@cython.final
@cython.internal
cdef class Ticket:
    """A place in a queue. It can't be given up: after an interrupt, someone must wait for the turn and pass it on."""

    cdef Words words
    cdef i64 queue, number
    cdef int kind
    cdef Atomic drawn, seen
    cdef bint folded

    cdef int wait(self) except -1:
        cdef i64 mask = mask_of(self.kind)
        if self.drawn is not None:
            self.number = self.words.endpoint.finish(self.drawn)
        if must_fold(self.kind, self.number) and not self.folded:
            self.folded = True
            signal(self.words, self.queue, -FOLD)
            signal(self.words, self.queue + COMPLETIONS, -FOLD)
        if self.seen is None or (self.words.endpoint.finish(self.seen) ^ self.number) & mask:
            self.words.wait_for(self.queue + COMPLETIONS, mask, self.number & mask, False, ANYONE)
        return 0

    def pass_on(self, list abandoned):
        with contextlib.suppress(MPI.Exception):  # the rank that failed is reported by the next call that needs it
            self.wait()
            signal(self.words, self.queue + COMPLETIONS, step_of(self.kind))
        abandoned.remove(self)


class Finisher(threading.Thread):
    avoids_mpi = True  # unless the window's atomics go through it


@cython.final
cdef class Locks:
    def __init__(self, Peers peers not None, bint may_use_threads):
        self.peers, self.may_use_threads, self.abandoned = peers, may_use_threads, []

    cdef int queue_up(self, Words words, i64 queue, int kind, i64 number) except -1:
        """Wait with ticket `number`; or, if the words are not mapped, with one that is drawn here."""
        cdef bint mapped = words.mapped != NULL
        cdef Ticket ticket = Ticket.__new__(Ticket)
        ticket.words, ticket.queue, ticket.kind, ticket.number = words, queue, kind, number
        try:
            if not mapped:  # both in one round trip
                ticket.drawn = words.endpoint.fetch_add(words.area, queue, step_of(kind))
                ticket.seen = words.endpoint.fetch_add(words.area, queue + COMPLETIONS, 0)
            return ticket.wait()
        except BaseException:
            if mapped or ticket.drawn is not None:
                self.abandoned.append(ticket)
                if self.may_use_threads:
                    Finisher(target=ticket.pass_on, args=(self.abandoned,), name="osc_rdma ticket", daemon=True).start()
            if kind == ALONE:
                leave_gate(self)
            raise

    cdef int settle(self) except -1:
        """Wait until the tickets of interrupted calls have been passed on."""
        while self.abandoned:
            if self.may_use_threads:
                until(functools.partial(operator.not_, self.abandoned), self.peers.watch)
            else:
                self.abandoned[0].pass_on(self.abandoned)
        return 0

    cdef int lock(self, Peer peer, bint exclusive) except -1:
        if not self.may_use_threads:
            self.settle()
        if not exclusive:
            acquire(self, peer.control, LOCK, LOW)
            self.shared += 1
            return 0
        pass_gate(self)
        return acquire(self, peer.control, LOCK, ALONE)

    cdef int unlock(self, Peer peer) except -1:
        """Complete the peer's transfers and release its lock. After an interrupt, this may be called again."""
        if peer.access != UNLOCKING:
            peer.was_exclusive = peer.access == EXCLUSIVE
            finish_and_signal(peer, LOCK + COMPLETIONS, ONE_HIGH if peer.was_exclusive else 1, False)
            peer.access = UNLOCKING
        if peer.issued != peer.completed:
            peer.complete(False)
        peer.access = CLOSED
        if peer.was_exclusive:
            return leave_gate(self)
        self.shared -= 1
        return 0

    cdef int take_shortcut(self) except -1:
        signal(self.master, SHORTCUT, ONE_HIGH)
        try:
            self.master.wait_for(SHORTCUT, ONE_HIGH - 1, 0, False, ANYONE)
        except BaseException:
            signal(self.master, SHORTCUT, -ONE_HIGH)
            raise
        return 0

    cdef int lock_all(self) except -1:
        cdef Words master = master_of(self)
        cdef bint inside = False
        if not self.may_use_threads:
            self.settle()
        acquire(self, master, GATE, LOW)
        try:
            while True:
                signal(master, SHORTCUT, 1)
                inside = True
                if read(master, SHORTCUT) < ONE_HIGH:
                    return 0
                inside = False
                signal(master, SHORTCUT, -1)
                master.wait_for(SHORTCUT, -ONE_HIGH, 0, False, ANYONE)
        except BaseException:
            signal(master, SHORTCUT, -inside)
            signal(master, GATE + COMPLETIONS, 1)
            raise

    cdef int unlock_all(self) except -1:
        signal(self.master, SHORTCUT, -1)
        return signal(self.master, GATE + COMPLETIONS, 1)


cdef inline int acquire(Locks self, Words words, i64 queue, int kind) except -1:
    cdef Queue *mapped = <Queue *>(words.mapped + queue)
    cdef i64 number = 0
    if words.mapped:
        number = atomics.fetch_add(&mapped.requests, step_of(kind))
        if not (atomics.load(&mapped.completions) ^ number) & mask_of(kind) and not must_fold(kind, number):
            return 0
    return self.queue_up(words, queue, kind, number)


cdef inline Words master_of(Locks self):
    if self.master is None:
        self.master = peer_of(self.peers, 0).control
    return self.master


cdef inline int pass_gate(Locks self) except -1:
    """A process passes once, however many exclusive locks it takes."""
    cdef Words master = master_of(self)
    cdef bint by_shortcut = self.shared > 0
    if not self.exclusive:
        if by_shortcut:
            self.take_shortcut()
        else:
            acquire(self, master, GATE, HIGH)
        if self.exclusive:  # another thread has passed meanwhile
            release_gate(master, by_shortcut)
        else:
            self.by_shortcut = by_shortcut
    self.exclusive += 1
    return 0


cdef inline int leave_gate(Locks self) except -1:
    self.exclusive -= 1
    return 0 if self.exclusive else release_gate(self.master, self.by_shortcut)


cdef inline int release_gate(Words master, bint by_shortcut) except -1:
    return signal(master, SHORTCUT, -ONE_HIGH) if by_shortcut else signal(master, GATE + COMPLETIONS, ONE_HIGH)
