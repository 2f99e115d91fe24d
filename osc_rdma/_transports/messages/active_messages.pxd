from osc_rdma._memory.region_table cimport Region
from osc_rdma._system.atomics cimport acquire, i64
from osc_rdma._transports.endpoint cimport Atomic, Endpoint
from osc_rdma._transports.messages.format cimport Request
from osc_rdma._transports.messages.link cimport LinkState
from osc_rdma._transports.transfer cimport Remote, Status, Transfer

cdef enum:  # lanes
    QUICK = 0
    BULK = 1


cdef struct Lane:
    # It is written under the link's lock, and read without.
    LinkState *link                   # null until it is connected
    i64 transfer, buffer, accumulate  # the numbers of this endpoint's newest requests of each sort
    i64 low, high                     # what its unfinished accumulates touch


cdef class ActiveMessages(Endpoint):
    cdef object dial
    cdef list links
    cdef bint has_bulk
    cdef Lane[2] lanes
    cdef i64 key  # of the data

    cdef int connect_lane(self, int lane) except -1 with gil
    cdef Status submit_fragments(self, Transfer *transfer, int lane) noexcept nogil
    cdef Status submit_notification(self, Transfer *transfer, int lane) noexcept nogil
    cdef int claim_waiting(self, int lane, int kind, Remote remote, i64 offset, i64 size, Request **request,
                           bint has_gil) except -1 nogil
    cdef Request *claim_word(self, int lane, int kind, Remote remote, i64 offset, i64 value) except NULL
    cdef int wait_until(self, int lane, i64 number, bint has_gil) except -1 nogil
    cdef Atomic atomic(self, int kind, Remote remote, i64 offset, i64 value, i64 expected)
    cdef int ask_for_region(self, Remote remote, i64 offset, int flags, Region *region, bint has_gil) except -1 nogil

    cdef inline LinkState *link_of(self, int lane) noexcept nogil:
        return <LinkState *>acquire(<i64 *>&self.lanes[lane].link)  # pairs with the release in `connect_lane`

    cdef inline bint is_pending(self, int lane, i64 number) noexcept nogil:
        # Pairs with the release of `acknowledged`, which follows the record of any refusal.
        return number and acquire(&self.link_of(lane).acknowledged) < number

    cdef inline i64 newest(self, int lane, bint local) noexcept nogil:
        return acquire(&self.lanes[lane].buffer if local else &self.lanes[lane].transfer)  # pairs with `count_in`

    cdef inline bint is_busy(self, int lane) noexcept nogil:
        return self.is_pending(lane, self.newest(lane, False))
