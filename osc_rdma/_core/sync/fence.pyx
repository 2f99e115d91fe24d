"""The fence: a dissemination barrier, by counters in the control blocks. Its wait can be interrupted and repeated.

It is also where a window's collective calls meet if they don't match. `Set_num_notify` crosses it with a flag of its
own. A `Free` that has long been waiting joins a fence that others have begun, and those then join its barrier.

A rank that learns of a lost one tells all its partners, since those wait only for it and would never find out.
"""

cimport cython

from osc_rdma._core.domain cimport peer_of
from osc_rdma._core.flush cimport COMPLETE, REPORT
from osc_rdma._core.sync.remote_counters cimport RemoteCounters, fetch_add, layout, offset_of, read, signal
from osc_rdma._system cimport atomics

import contextlib

from mpi4py import MPI

from osc_rdma._core import dropped
from osc_rdma._system.errors import Error, Lost, lost

cdef enum:
    COUNT_BITS = 40  # of a fence word; above them is a failing rank plus one, and then the flags
    LOSS_STEP = 2    # news of a loss adds this to a count, for each unit of the lost rank plus one
    MOST_NAMED = 1048575  # a higher rank that fails is given as this one

cdef i64 COUNT_MASK = (<i64>1 << COUNT_BITS) - 1
cdef i64 RECLAIMS = <i64>1 << 60      # some rank has a new note in dropped.py
cdef i64 FOR_COUNTERS = <i64>1 << 61  # the sender is in `Set_num_notify`
cdef i64 FOR_FREE = <i64>1 << 62      # some rank is in `Free`
cdef dict notes = dropped.notes


cdef inline int name_of(int rank) noexcept:
    return min(rank + 1, <int>MOST_NAMED)


cdef inline i64 fence_word(i64 count, int round) noexcept:
    # A rank is at most one fence ahead of another, so alternate words keep two fences' failures apart.
    return offset_of(&layout().fences[count & 1][round])


@cython.final
cdef class Fences:
    def __init__(self, Domain domain not None):
        self.domain = domain
        domain.fences = self

    def is_awaited(self):
        """Whether another rank has begun a fence that this one has not."""
        cdef RemoteCounters own = peer_of(self.domain, self.domain.rank).control
        cdef int round = 0
        while not self.begun and <i64>1 << round < self.domain.size:
            if read(own, fence_word(self.count + 1, round)) & COUNT_MASK >= (self.count + 2) // 2:
                return True
            round += 1
        return False

    def cross_for_free(self):
        self.run_rounds(None, FOR_FREE)

    cpdef int cross_for_counters(self) except -1:
        return self.run_rounds(None, FOR_COUNTERS)

    cdef int finish_transfers(self, Peer partner, i64 offset) except -1:
        """The first round's signal travels with the transfers to that round's partner, if nothing else is pending."""
        cdef Domain domain = self.domain
        cdef bint alone
        cdef i64 failure = 1 + (<i64>name_of(domain.rank) << COUNT_BITS)
        try:
            alone = atomics.peek(&domain.origin.dirty_count) == 1 and atomics.peek(&partner.target.is_dirty)
            # That signal has no room for a flag.
            if alone and not self.reclaims and partner.can_follow() and self.error is None and not self.signalled:
                self.signalled = partner.endpoint.signal_outcome(partner.control.remote, offset, failure)
                atomics.fetch_add(&partner.target.issued, 1)
            domain.flush_all(False, COMPLETE | REPORT)
        except MPI.Exception as error:
            self.error = self.error or error
        self.finished, self.failed = True, 0 if self.error is None else name_of(domain.rank)
        return 0

    cpdef int cross(self, object error=None) except -1:
        """Complete all transfers, and wait for all ranks. If one has an `error`, or a failed transfer, all raise."""
        cdef Domain domain = self.domain
        domain.begin_synchronising()
        try:
            return self.run_rounds(error, 0)
        finally:
            domain.synchronising = False

    cdef int run_rounds(self, object error, i64 call) except -1:
        cdef Domain domain = self.domain
        if not self.begun:
            self.begun, self.finished, self.round, self.error = True, call != 0, 0, error
            self.call, self.failed, self.meets_free = call, 0, call == FOR_FREE
            self.count += 1
            self.reclaims = not call and len(notes) and max(notes) > self.last_note
            if self.reclaims:
                self.last_note = max(notes)
        if domain.observer is not None and not (self.round or self.signalled):
            domain.observer.note("fencing", self.count)
        if not self.finished:
            self.finish_transfers(peer_of(domain, (domain.rank + 1) % domain.size), fence_word(self.count, 0))
        try:
            self.exchange_signals()
        except Lost as loss:
            self.spread_loss(loss.rank)
            raise
        if domain.observer is not None:
            domain.observer.note("fenced", self.count)
        if self.reclaims and not (self.failed or self.meets_free):
            self.reclaiming = self.reclaiming or dropped.Reclaiming.among(domain)
            self.reclaiming.finish()
        self.begun, self.reclaiming = False, None
        return self.conclude() if self.failed or self.meets_free else 0

    cdef int exchange_signals(self) except -1:
        cdef Domain domain = self.domain
        cdef RemoteCounters own = peer_of(domain, domain.rank).control
        cdef i64 offset, word, distance, excess, due = (self.count + 1) // 2
        cdef int source
        while (distance := <i64>1 << self.round) < domain.size:
            offset = fence_word(self.count, self.round)
            if not self.signalled:
                word = 1 + (<i64>self.failed << COUNT_BITS) | self.call | FOR_FREE * self.meets_free
                word |= RECLAIMS * self.reclaims
                signal(peer_of(domain, (domain.rank + distance) % domain.size).control, offset, word)
                self.signalled = True
            source = (domain.rank + domain.size - distance) % domain.size
            word = own.wait_until_reaches(offset, COUNT_MASK, due, rank=source)
            if excess := (word & COUNT_MASK) - due:  # one less if the news has come in place of the signal
                raise lost((excess + 1) // LOSS_STEP - 1, f"rank {source} reports so")
            word &= ~COUNT_MASK
            if word or self.call:
                fetch_add(own, offset, -word)
                self.hear(word, source)
            self.round, self.signalled = self.round + 1, False
        return 0

    def spread_loss(self, int rank):
        """Tell the partner of each round, once. It may be in this fence or the next, so both of its words get it."""
        cdef Domain domain = self.domain
        cdef int round, partner
        if self.has_spread_loss:
            return
        self.has_spread_loss = True
        for round in range((<object>(domain.size - 1)).bit_length()):
            partner = (domain.rank + (<i64>1 << round)) % domain.size
            if partner == rank:
                continue
            with contextlib.suppress(MPI.Exception):  # that one is lost too
                for count in (self.count, self.count + 1):
                    signal(peer_of(domain, partner).control, fence_word(count, round), LOSS_STEP * (<i64>rank + 1))

    cdef void hear(self, i64 word, int source) noexcept:
        self.meets_free |= word & FOR_FREE != 0
        self.reclaims |= word & RECLAIMS != 0
        self.failed = self.failed or (word & (RECLAIMS - 1)) >> COUNT_BITS
        if (word ^ self.call) & FOR_COUNTERS:
            self.failed = self.failed or name_of(source)

    cdef int conclude(self) except -1:
        if self.call == FOR_FREE:  # whose barrier will fail
            return 0
        if self.meets_free:
            self.domain.refuse_to_close()
            raise Error(MPI.ERR_RMA_SYNC, "the ranks are in different collective calls: another is freeing the window")
        if self.error is not None:
            raise self.error
        cause = f"the fence failed on rank {self.failed - 1}, or that rank is in another collective call on the window"
        raise Error(MPI.ERR_RMA_SYNC, cause)
