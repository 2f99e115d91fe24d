from cpython.ref cimport PyObject
from libc.stdint cimport INT64_MAX, INT64_MIN

from osc_rdma._datatypes.layout cimport Cursor, Fragment
from osc_rdma._memory.region_table cimport Region
from osc_rdma._system.atomics cimport acquire, i64, peek, poke, release
from osc_rdma._system.wait cimport Progress
from osc_rdma._transports.endpoint cimport Atomic, Completion, Endpoint
from osc_rdma._transports.messages.format cimport FETCH, FOLLOWED, Request, described, set_operator
from osc_rdma._transports.messages.link cimport Link, LinkState, expect, thread_mark
from osc_rdma._transports.transfer cimport ACCUMULATE, Remote, Transfer

cdef enum:  # lanes
    QUICK = 0
    BULK = 1


cdef struct Lane:
    # It is written under the link's lock, and read without.
    LinkState *link                   # null until it is connected
    i64 transfer, buffer, accumulate  # the numbers of this endpoint's newest requests of each sort
    i64 low, high                     # what its unfinished accumulates touch


cdef class ActiveMessages(Endpoint):
    cdef object connect
    cdef Progress progress
    cdef Link quick, bulk
    cdef bint has_bulk
    cdef Lane[2] lanes
    cdef i64 key  # of the data

    cdef Link link(self, int lane)
    cdef int wait_for(self, int lane, i64 number) except -1
    cdef Request *claim_soon(self, LinkState *link, i64 size, bint has_gil) noexcept nogil
    cdef void commit_notification(self, int lane, Request *request, const Transfer *transfer,
                                  i64 before) noexcept nogil
    cdef int follow(self, const Transfer *transfer, int lane, i64 number) except -1
    cdef int stream(self, Link link, const Transfer *transfer) except -1
    cdef int fragments(self, Link link, Lane *lane, const Transfer *transfer) except -1
    cdef Request *claim_blocks(self, Link link, const Transfer *transfer, const Fragment *fragment,
                               i64 extra) except NULL
    cdef Atomic atomic(self, int kind, Remote remote, i64 offset, i64 value, i64 expected)
    cdef bint ask_for_region(self, Remote remote, i64 offset, int flags, Region *region) except -1

    cdef inline LinkState *state_of(self, int lane) noexcept nogil:
        return <LinkState *>acquire(<i64 *>&self.lanes[lane].link)  # pairs with the release in `link`

    cdef inline bint is_pending(self, int lane, i64 number) noexcept nogil:
        # Pairs with the release of `acknowledged`, which follows the record of any refusal.
        return number and acquire(&self.state_of(lane).acknowledged) < number

    cdef inline i64 newest(self, int lane, bint local) noexcept nogil:
        return acquire(&self.lanes[lane].buffer if local else &self.lanes[lane].transfer)  # pairs with `count_in`

    cdef inline i64 accumulate_to_follow(self, int lane, const Transfer *transfer) noexcept nogil:
        """Two accumulates on the same bytes must not pass each other. The number of one in the other lane, or 0."""
        cdef Lane *other = &self.lanes[1 - lane]
        if transfer.kind == ACCUMULATE and transfer.target.low < peek(&other.high):
            return acquire(&other.accumulate) if peek(&other.low) < transfer.target.high else 0
        return 0

    cdef inline Request *claim(self, Link link, int kind, Remote remote, i64 offset, i64 size, i64 extra) except NULL:
        cdef Request *request = link.claim(sizeof(Request) + extra, self.progress, self.rank)
        request.kind, request.key, request.offset, request.size = kind, remote.key, offset, size
        return request

    cdef inline Request *claim_fragment(self, Link link, const Transfer *transfer, const Fragment *fragment,
                                        i64 extra) except NULL:
        cdef Request *request
        if fragment.blocks:
            request = self.claim_blocks(link, transfer, fragment, extra)
        else:
            request = self.claim(link, transfer.kind, transfer.remote, fragment.address, fragment.bytes, extra)
        if transfer.kind == ACCUMULATE:
            set_operator(request, transfer.operator)
        return request

    cdef inline int commit_fragment(self, Link link, Request *request, const Transfer *transfer, i64 size,
                                    bint uses_buffer) except -1:
        """If the request no longer `uses_buffer`, it is already complete at the origin."""
        cdef bint followed = transfer.completion and (uses_buffer or not (<Completion>transfer.completion).local)
        request.flags |= FOLLOWED * followed
        if transfer.notify:
            request.thread = thread_mark()
        cdef i64 number = link.commit(request, size)
        return self.follow(transfer, link is self.bulk, number) if followed else 0

    cdef inline i64 commit_question(self, Link link, Request *request, owner, void *answer, i64 size) noexcept:
        request.flags |= FETCH
        cdef Cursor *result = &expect(link.state, <PyObject *>owner, NULL, size).result
        result.shape, result.address = NULL, <i64>answer
        return link.commit(request, 0)


cdef inline void count_in(Lane *lane, LinkState *link, const Transfer *transfer, bint uses_buffer) noexcept nogil:
    """Make the claimed request one that flushes wait for. `transfer` is null for a signal."""
    cdef i64 number = link.sent + 1
    cdef bint is_first = lane.accumulate <= link.acknowledged
    release(&lane.transfer, number)
    if uses_buffer:
        release(&lane.buffer, number)
    if transfer and transfer.kind == ACCUMULATE:
        poke(&lane.low, min(INT64_MAX if is_first else lane.low, transfer.target.low))
        poke(&lane.high, max(INT64_MIN if is_first else lane.high, transfer.target.high))
        release(&lane.accumulate, number)


cdef inline char *data_of(Request *request) noexcept:
    return <char *>(request + 1) + described(request)
