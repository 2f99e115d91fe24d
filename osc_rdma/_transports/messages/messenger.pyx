"""The endpoint of `fifo` and `tcp`: it turns transfers into requests.

Over sockets there are two lanes, each a link, so that small operations don't queue behind bulk data.
"""

cimport cython
from cpython.ref cimport PyObject
from libc.stdint cimport INT64_MAX, INT64_MIN
from libc.string cimport memcpy

from osc_rdma._datatypes.layout cimport (
    MAX_RUNS, OP_SWAP_IF_EQUAL, Cursor, Fragment, Run, advance, copy, element_budget, pack, rewind,
)
from osc_rdma._memory.table cimport Region
from osc_rdma._system.atomics cimport i64, peek
from osc_rdma._system.wait cimport Watch
from osc_rdma._transports.endpoint cimport ACCUMULATE, PUT, Area, Atomic, Endpoint, Transfer
from osc_rdma._transports.messages.format cimport (
    ACKNOWLEDGE, FETCH, INDEXED, REQUEST_ADD, REQUEST_LOOK_UP, REQUEST_NOTIFY, REQUEST_SWAP, STREAMED, Request, padded,
)
from osc_rdma._transports.messages.link cimport Expected, Link

from mpi4py import MPI

from osc_rdma._system.errors import Error

cdef enum:
    QUICK = 0
    BULK = 1
    BULK_BYTES = 32768
    FROM_ITS_PLACE = 16384  # bytes, from which a socket takes a fragment's data without a copy


cdef struct Lane:
    # The numbers of this endpoint's newest requests of each sort.
    i64 transfer, buffer, accumulate
    i64 low, high  # what its unfinished accumulates touch


@cython.final
cdef class Messenger(Endpoint):
    """`connect(lane)` gives the link of a lane, of which there are `lanes`."""

    cdef object connect
    cdef Watch watch
    cdef Link quick, bulk
    cdef bint has_bulk
    cdef Lane[2] lanes
    cdef i64 key  # of the data

    def __init__(self, str name, int rank, Watch watch, connect, int lanes):
        self.name, self.rank, self.watch, self.connect = name, rank, watch, connect
        self.applies, self.has_bulk = True, lanes > 1

    cdef inline Link link(self, int lane):
        if lane == QUICK:
            if self.quick is None:
                self.quick = self.connect(QUICK)
            return self.quick
        if self.bulk is None:
            self.bulk = self.connect(BULK)
        return self.bulk

    cdef inline bint is_pending(self, int lane, i64 number) noexcept:
        return number and peek(&(self.bulk if lane else self.quick).state.acknowledged) < number

    cdef int wait_for(self, int lane, i64 number) except -1:
        if number:
            self.waits += self.is_pending(lane, number)
            self.link(lane).wait_for(number, self.watch, self.rank)
        return 0

    cdef inline Request *claim(self, Link link, int kind, Area area, i64 offset, i64 size, i64 extra) except NULL:
        cdef Request *request = link.claim(sizeof(Request) + extra, self.watch, self.rank)
        request.kind, request.key, request.offset, request.size = kind, area.key, offset, size
        return request

    cdef int start(self, Transfer *transfer) except -1:
        cdef int lane = self.has_bulk and transfer.target.bytes >= BULK_BYTES
        cdef Link link = self.link(lane)
        cdef Lane *mine = &self.lanes[lane]
        cdef Request *request
        self.key = transfer.area.key
        if transfer.kind == ACCUMULATE and self.has_bulk:
            self.keep_order(lane, transfer)
        cdef i64 before = link.state.sent
        if lane == BULK and transfer.kind != ACCUMULATE and not (
            transfer.target.shape or (transfer.source.shape if transfer.kind == PUT else transfer.result.shape)
        ):
            self.stream(link, transfer)
        else:
            self.fragments(link, mine, transfer)
        if transfer.notify:
            request = self.claim(link, REQUEST_NOTIFY, transfer.counters, transfer.notify, 0, 0)
            request.size = link.state.sent - before
            mine.transfer = link.commit(request, 0)
            link.send()
        if transfer.wait and mine.buffer > before:
            self.wait_for(lane, mine.buffer)
        return 0

    cdef int keep_order(self, int lane, const Transfer *transfer) except -1:
        """Two accumulates on the same bytes must not pass each other in different lanes."""
        cdef Lane *mine = &self.lanes[lane]
        cdef Lane *other = &self.lanes[1 - lane]
        if transfer.target.low < other.high and other.low < transfer.target.high:
            self.wait_for(1 - lane, other.accumulate)
        if not self.is_pending(lane, mine.accumulate):
            mine.low, mine.high = INT64_MAX, INT64_MIN
        mine.low, mine.high = min(mine.low, transfer.target.low), max(mine.high, transfer.target.high)
        return 0

    cdef int stream(self, Link link, const Transfer *transfer) except -1:
        cdef i64 size = transfer.target.bytes
        cdef Request *request = self.claim(link, transfer.kind, transfer.area, transfer.target.address, size, 0)
        cdef Expected *expected
        if transfer.kind == PUT:
            request.flags = STREAMED | ACKNOWLEDGE
            link.expect(transfer.source.owner, 0)
            link.state.stream.body, link.state.stream.body_left = <char *>transfer.source.address, size
        else:
            request.flags = STREAMED | FETCH
            expected = link.expect(transfer.result.owner, size)
            expected.streamed, expected.result.address = True, transfer.result.address
        self.lanes[BULK].transfer = self.lanes[BULK].buffer = link.state.sent + 1
        link.commit(request, size)
        if transfer.kind != PUT:
            link.send()
        return 0

    cdef int fragments(self, Link link, Lane *lane, const Transfer *transfer) except -1:
        cdef Run[MAX_RUNS] runs
        cdef Fragment fragment
        cdef Cursor target, source, result
        cdef Request *request
        cdef char *data
        cdef const char *compare = transfer.compare
        cdef bint fetches = transfer.result.bytes > 0, in_place
        cdef i64 copies = transfer.source.bytes > 0, budget = link.state.stream.fragment, described, size
        rewind(&target, &transfer.target)
        rewind(&source, &transfer.source)
        rewind(&result, &transfer.result)
        if transfer.kind == ACCUMULATE:
            copies += transfer.operator.op == OP_SWAP_IF_EQUAL
            if target.left > 16 or target.shape:
                budget = element_budget(transfer.operator, &transfer.target, budget // max(copies, 1))
        while target.left:
            advance(&target, budget, &fragment, runs, MAX_RUNS)
            size = fragment.bytes
            described = fragment.blocks * (sizeof(i64) if fragment.offsets else sizeof(Run))
            in_place = (
                self.has_bulk and copies == 1 and not fetches and not source.shape and size >= FROM_ITS_PLACE
                and size % 8 == 0
            )
            request = self.claim(link, transfer.kind, transfer.area, fragment.address, size,
                                 described + (0 if in_place else padded(copies * size)))
            request.blocks, request.flags = fragment.blocks, (INDEXED if fragment.offsets else 0) | FETCH * fetches
            data = <char *>(request + 1) + described
            if described:
                memcpy(request + 1, <void *>fragment.offsets if fragment.offsets else <void *>runs, described)
            if in_place:
                link.expect(transfer.source.owner, 0)
                link.state.stream.body, link.state.stream.body_left = <char *>source.address, size
                source.address += size
            elif copies and source.shape:
                pack(&source, data, size)
            elif copies:
                copy(data, <char *>source.address, size)
                source.address += size
            if copies == 2:
                memcpy(data + size, compare, size)
                compare += size
            if fetches:
                link.expect(transfer.result.owner, size).result = result
                if target.left:
                    pack(&result, NULL, size)
            lane.transfer = link.state.sent + 1
            if fetches or in_place:
                lane.buffer = lane.transfer
            if transfer.kind == ACCUMULATE:
                request.operator, lane.accumulate = transfer.operator, lane.transfer
            link.commit(request, size)
        return 0

    cdef int flush(self, bint local) except -1:
        if self.is_pending(BULK, self.newest(BULK, local)):
            self.ask(local)
        self.wait_for(BULK, self.newest(BULK, local))
        return self.wait_for(QUICK, self.newest(QUICK, local))

    cdef int ask(self, bint local) except -1:
        cdef int lane
        for lane in range(2):
            if self.is_pending(lane, self.newest(lane, local)):
                self.link(lane).ask(self.newest(lane, local), self.watch, self.rank)
                self.link(lane).send()
        return 0

    cdef inline i64 newest(self, int lane, bint local) noexcept:
        return self.lanes[lane].buffer if local else self.lanes[lane].transfer

    cdef bint take_rejection(self, i64 *low, i64 *high) noexcept:
        cdef Request request
        cdef bint found = self.quick is not None and self.quick.take_rejection(self.key, &request)
        found |= self.bulk is not None and self.bulk.take_rejection(self.key, &request)
        if found:
            low[0], high[0] = request.offset, request.offset + request.size
        return found

    cdef Atomic atomic(self, int kind, Area area, i64 offset, i64 value, i64 expected):
        cdef Link link = self.link(QUICK)
        cdef Atomic atomic = Atomic.__new__(Atomic)
        cdef Request *request = self.claim(link, kind, area, offset, value, sizeof(i64) * (kind == REQUEST_SWAP))
        request.flags = FETCH
        if kind == REQUEST_SWAP:
            (<i64 *>(request + 1))[0] = expected
        link.expect(<PyObject *>atomic, sizeof(i64)).result = Cursor(NULL, <i64>&atomic.old, sizeof(i64), 0, 0, 0)
        atomic.key, atomic.number = area.key, link.commit(request, 0)
        return atomic

    cdef Atomic fetch_add(self, Area area, i64 offset, i64 value):
        return self.atomic(REQUEST_ADD, area, offset, value, 0)

    cdef Atomic compare_swap(self, Area area, i64 offset, i64 expected, i64 value):
        return self.atomic(REQUEST_SWAP, area, offset, value, expected)

    cdef i64 finish(self, Atomic atomic) except? -1:
        cdef Request request
        self.wait_for(QUICK, atomic.number)
        if self.quick.take_rejection(atomic.key, &request):
            raise Error(MPI.ERR_WIN, f"rank {self.rank} has freed the window")
        return atomic.old

    cdef int signal(self, Area area, i64 offset, i64 value, bint ordered) except -1:
        cdef int lane = ordered and self.is_pending(BULK, self.lanes[BULK].transfer)
        if lane == BULK:
            self.wait_for(QUICK, self.lanes[QUICK].transfer)
        cdef Link link = self.link(lane)
        cdef i64 number = link.commit(self.claim(link, REQUEST_ADD, area, offset, value, 0), 0)
        if ordered:
            self.lanes[lane].transfer = number
        return 0

    cdef int send(self) except -1:
        if self.quick is not None:
            self.quick.send()
        return 0

    cdef bint look_up(self, Area area, i64 offset, Region *region) except -1:
        cdef bytearray answer = bytearray(sizeof(Region))  # outlives an interrupted wait
        cdef Link link = self.link(QUICK)
        self.key = area.key
        cdef Request *request = self.claim(link, REQUEST_LOOK_UP, area, offset, 0, 0)
        request.flags = FETCH
        link.expect(<PyObject *>answer, sizeof(Region)).result = Cursor(NULL, <i64><char *>answer, 0, 0, 0, 0)
        self.wait_for(QUICK, link.commit(request, 0))
        memcpy(region, <char *>answer, sizeof(Region))
        return region.size > 0
