from cpython.ref cimport PyObject
from libc.string cimport memcpy

from osc_rdma._datatypes.layout cimport Cursor, Fragment, Run
from osc_rdma._system.atomics cimport i64, peek
from osc_rdma._system.wait cimport Watch
from osc_rdma._transports.endpoint cimport ACCUMULATE, Area, Atomic, Endpoint, Transfer
from osc_rdma._transports.messages.format cimport FETCH, INDEXED, Request, described
from osc_rdma._transports.messages.link cimport Link

cdef enum:  # lanes
    QUICK = 0
    BULK = 1


cdef struct Lane:
    # The numbers of this endpoint's newest requests of each sort.
    i64 transfer, buffer, accumulate
    i64 low, high  # what its unfinished accumulates touch


cdef class Messenger(Endpoint):
    cdef object connect
    cdef Watch watch
    cdef Link quick, bulk
    cdef bint has_bulk
    cdef Lane[2] lanes
    cdef i64 key  # of the data

    cdef Link link(self, int lane)
    cdef int wait_for(self, int lane, i64 number) except -1
    cdef int keep_order(self, int lane, const Transfer *transfer) except -1
    cdef int stream(self, Link link, const Transfer *transfer) except -1
    cdef bint let_pull(self, Link link, const Transfer *transfer) except -1
    cdef int fragments(self, Link link, Lane *lane, const Transfer *transfer) except -1
    cdef Atomic atomic(self, int kind, Area area, i64 offset, i64 value, i64 expected)

    cdef inline bint is_pending(self, int lane, i64 number) noexcept:
        return number and peek(&(self.bulk if lane else self.quick).state.acknowledged) < number

    cdef inline i64 newest(self, int lane, bint local) noexcept:
        return self.lanes[lane].buffer if local else self.lanes[lane].transfer

    cdef inline Request *claim(self, Link link, int kind, Area area, i64 offset, i64 size, i64 extra) except NULL:
        cdef Request *request = link.claim(sizeof(Request) + extra, self.watch, self.rank)
        request.kind, request.key, request.offset, request.size = kind, area.key, offset, size
        return request

    cdef inline Request *claim_fragment(self, Link link, const Transfer *transfer, const Fragment *fragment,
                                        i64 extra) except NULL:
        cdef i64 size = fragment.blocks * (sizeof(i64) if fragment.offsets else sizeof(Run))
        cdef Request *request = self.claim(
            link, transfer.kind, transfer.area, fragment.address, fragment.bytes, size + extra)
        request.blocks, request.flags = fragment.blocks, INDEXED if fragment.offsets else 0
        if size:
            memcpy(request + 1, <void *>fragment.offsets if fragment.offsets else <void *>fragment.runs, size)
        if transfer.kind == ACCUMULATE:
            request.operator = transfer.operator
        return request

    cdef inline i64 commit_question(self, Link link, Request *request, owner, void *answer, i64 size) noexcept:
        request.flags = FETCH
        link.expect(<PyObject *>owner, size).result = Cursor(NULL, <i64>answer, size, 0, 0, 0)
        return link.commit(request, 0)


cdef inline char *data_of(Request *request) noexcept:
    return <char *>(request + 1) + described(request)
