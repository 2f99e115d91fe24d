"""The endpoint of `fifo` where `cma` works too: the target may copy a part of a large put or get itself."""

cimport cython
from cpython.ref cimport PyObject
from posix.unistd cimport getpid

from osc_rdma._datatypes.layout cimport Span, contiguous
from osc_rdma._system.atomics cimport exchange, i64, now, peek
from osc_rdma._transports.endpoint cimport Atomic, Endpoint
from osc_rdma._transports.messages.active_messages cimport QUICK, ActiveMessages
from osc_rdma._transports.messages.format cimport (
    ACKNOWLEDGE, ONE_OFFER, PULLED, REQUEST_CAN_PULL, Request, Source, claim_chunk,
)
from osc_rdma._transports.messages.link cimport OFFERS, Link, LinkState, expect, send_now
from osc_rdma._transports.transfer cimport PUT, Remote, Transfer

cdef enum:
    CHUNK = 131072
    OFFERED_CHUNKS = 32
    OFFERED = 4194304

cdef i64 pid = getpid()


cdef int copy_part(Endpoint immediate, const Transfer *whole, i64 start, i64 size) except -1:
    cdef Transfer part = whole[0]
    cdef Span *local = &part.source if part.kind == PUT else &part.result
    contiguous(local, local.address + start, size, local.owner)
    contiguous(&part.target, part.target.address + start, size, NULL)
    return immediate.start(&part)


@cython.final
cdef class PullingMessages(ActiveMessages):
    cdef bint has_asked  # each window asks anew: this process may have stopped being dumpable
    cdef i64 polls       # the target's, when they were last read

    cdef bint is_attended(self) noexcept nogil:
        cdef LinkState *link = self.state_of(QUICK)
        return link and peek(&link.port.waiters) > 0

    cdef bint has_polled(self) noexcept:
        if self.quick is None:
            return True  # only a message can find out
        cdef i64 before = self.polls
        self.polls = peek(&self.quick.state.port.polls)
        return self.polls != before

    cdef int share(self, Endpoint immediate, Transfer *transfer) except -1:
        cdef Link link = None if self.progress.oversubscribed else self.link(QUICK)
        if link is None or not self.can_pull(link) or link.offering:
            return immediate.start(transfer)
        link.offering = True
        cdef i64 done = 0
        try:
            while done < transfer.target.bytes:
                self.offer(link, immediate, transfer, done, min(transfer.target.bytes - done, <i64>OFFERED))
                done += OFFERED
        finally:
            exchange(&link.state.slot.unclaimed, 0)
            link.offering = False
        return 0

    cdef int offer(self, Link link, Endpoint immediate, const Transfer *transfer, i64 start, i64 size) except -1:
        """We claim chunks from the front, and the target from the back. We never wait for one that it hasn't begun."""
        cdef const Span *local = &transfer.source if transfer.kind == PUT else &transfer.result
        cdef i64 chunks = (size + CHUNK - 1) // CHUNK, index, at, ours = 0
        cdef i64[OFFERED_CHUNKS] numbers
        cdef Request *request
        cdef Request refused
        cdef list holder = [<object>local.owner]  # the link may keep this for long, as no flush waits for an offer
        link.offers += 1
        exchange(&link.state.slot.unclaimed, link.offers * ONE_OFFER + chunks)
        for index in range(chunks - 1, chunks // 2 - 1, -1):
            at = index * CHUNK
            request = self.claim(link, transfer.kind, transfer.remote, transfer.target.address + start + at,
                                 min(size - at, <i64>CHUNK), sizeof(Source))
            request.flags = PULLED | ACKNOWLEDGE
            (<Source *>(request + 1))[0] = Source(pid, local.address + start + at, link.offers)
            expect(link.state, <PyObject *>holder, NULL, 0)
            numbers[index] = link.commit(request, 0)
        send_now(link.state)
        while claim_chunk(link.state.slot, link.offers):
            copy_part(immediate, transfer, start + ours * CHUNK, min(size - ours * CHUNK, <i64>CHUNK))
            ours += 1
        if ours < chunks:
            self.wait_for(QUICK, numbers[ours])
            if link.take_rejection(OFFERS, &refused):  # the same copy from here will succeed, or say why not
                copy_part(immediate, transfer, start + ours * CHUNK, size - ours * CHUNK)
        holder.clear()
        return 0

    cdef bint can_pull(self, Link link) except -1:
        cdef Atomic answer
        cdef Request *request
        if not self.has_asked:
            answer = Atomic.__new__(Atomic)
            answer.key = now()  # a word that no other process would have at that address
            request = self.claim(link, REQUEST_CAN_PULL, Remote(0, 0, 0), 0, answer.key, sizeof(Source))
            (<Source *>(request + 1))[0] = Source(pid, <i64>&answer.key, 0)
            self.wait_for(QUICK, self.commit_question(link, request, answer, &answer.old, sizeof(i64)))
            link.can_pull, self.has_asked = answer.old == 1, True
        return link.can_pull
