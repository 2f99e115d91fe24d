"""The endpoint of `fifo` and `tcp`: it turns transfers into requests.

Over sockets there are two lanes, each a link, so that small operations don't queue behind bulk data.
"""

cimport cython
from cpython.ref cimport PyObject
from libc.stdint cimport INT64_MAX, INT64_MIN
from libc.string cimport memcpy
from posix.unistd cimport getpid

from osc_rdma._datatypes.layout cimport (
    MAX_RUNS, OP_SWAP_IF_EQUAL, Cursor, Fragment, Run, Span, advance, contiguous, copy, element_budget, pack, rewind,
)
from osc_rdma._memory.table cimport Region
from osc_rdma._system.atomics cimport exchange, i64, now, peek
from osc_rdma._system.wait cimport Watch
from osc_rdma._transports.endpoint cimport ACCUMULATE, PUT, Area, Atomic, Endpoint, Transfer, is_contiguous
from osc_rdma._transports.messages.format cimport (
    ACKNOWLEDGE, FETCH, INDEXED, ONE_OFFER, PULLED, PULLED_FRAGMENT, REQUEST_ADD, REQUEST_CAN_PULL, REQUEST_LOOK_UP,
    REQUEST_NOTIFY, REQUEST_SWAP, STREAMED, TIMED_FROM, Request, Source, claim_chunk, described, note_cost, padded,
)
from osc_rdma._transports.messages.link cimport OFFERS, Expected, Link
from osc_rdma._transports.messages.stream cimport lend_pages

from mpi4py import MPI

from osc_rdma._system.errors import Error

cdef enum:
    QUICK = 0
    BULK = 1
    BULK_BYTES = 32768
    CHUNK = 131072
    OFFERED_CHUNKS = 32
    OFFERED = 4194304
    TRY_OTHER_EVERY = 32
    FROM_ITS_PLACE = 16384  # bytes, from which a socket takes a fragment's data without a copy

cdef i64 pid = getpid()


cdef inline char *data_of(Request *request) noexcept:
    return <char *>(request + 1) + described(request)


cdef int copy_part(Endpoint direct, const Transfer *whole, i64 start, i64 size) except -1:
    cdef Transfer part = whole[0]
    cdef Span *local = &part.source if part.kind == PUT else &part.result
    contiguous(local, local.address + start, size, local.owner)
    contiguous(&part.target, part.target.address + start, size, NULL)
    return direct.start(&part)


cdef struct Lane:
    # The numbers of this endpoint's newest requests of each sort.
    i64 transfer, buffer, accumulate
    i64 low, high  # what its unfinished accumulates touch


@cython.final
cdef class Messenger(Endpoint):
    """`connect(lane)` gives the link of a lane, of which there are `lanes`. `may_pull`: `cma` is allowed too."""

    cdef object connect
    cdef Watch watch
    cdef Link quick, bulk
    cdef bint has_bulk, may_pull
    cdef Lane[2] lanes
    cdef i64 key  # of the data

    def __init__(self, str name, int rank, Watch watch, connect, int lanes, bint may_pull=False):
        self.name, self.rank, self.watch, self.connect = name, rank, watch, connect
        self.applies, self.has_bulk, self.may_pull = True, lanes > 1, may_pull

    cdef inline Link link(self, int lane):
        if lane == QUICK:
            if self.quick is None:
                self.quick = self.connect(QUICK)
            return self.quick
        if self.bulk is None:
            self.bulk = self.connect(BULK)
            lend_pages(&self.bulk.state.stream)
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
        if lane == BULK and transfer.kind != ACCUMULATE and is_contiguous(transfer):
            self.stream(link, transfer)
        elif transfer.source.bytes >= TIMED_FROM and self.is_pulled(link, transfer):
            self.let_pull(link, transfer)
        else:
            self.fragments(link, mine, transfer)
        if transfer.notify:
            request = self.claim(link, REQUEST_NOTIFY, transfer.counters, transfer.notify, 0, 0)
            request.blocks = min(link.state.sent - before, 0xffff)
            mine.transfer = link.commit(request, 0)
            link.send()
        if transfer.wait and mine.buffer > before:
            self.wait_for(lane, mine.buffer)
        return 0

    cdef int keep_order(self, int lane, const Transfer *transfer) except -1:
        """Two accumulates on the same bytes must not pass each other in different lanes."""
        cdef Lane *other = &self.lanes[1 - lane]
        if transfer.target.low < other.high and other.low < transfer.target.high:
            self.wait_for(1 - lane, other.accumulate)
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

    cdef bint is_pulled(self, Link link, const Transfer *transfer) except -1:
        """A ring is faster between processors that share a cache, and far slower otherwise. So both are timed."""
        if transfer.kind != ACCUMULATE or transfer.source.shape or transfer.result.bytes:
            return False
        if not self.can_pull(link):
            return False
        link.choices += 1
        cdef const i64 *costs = link.state.slot.costs
        return (peek(&costs[1]) < peek(&costs[0]) + link.filling_cost) != (link.choices % TRY_OTHER_EVERY == 0)

    cdef int share(self, Endpoint direct, Transfer *transfer) except -1:
        cdef Link link = self.link(QUICK) if self.may_pull and not self.watch.crowded else None
        if link is None or not self.can_pull(link) or link.offering:
            return direct.start(transfer)
        link.offering = True
        cdef i64 done = 0
        try:
            while done < transfer.target.bytes:
                self.offer(link, direct, transfer, done, min(transfer.target.bytes - done, <i64>OFFERED))
                done += OFFERED
        finally:
            exchange(&link.state.slot.unclaimed, 0)
            link.offering = False
        return 0

    cdef int offer(self, Link link, Endpoint direct, const Transfer *transfer, i64 start, i64 size) except -1:
        """We claim chunks from the front, and the target from the back. We never wait for one that it hasn't begun."""
        cdef const Span *local = &transfer.source if transfer.kind == PUT else &transfer.result
        cdef i64 chunks = (size + CHUNK - 1) // CHUNK, index, at, ours = 0
        cdef i64[OFFERED_CHUNKS] numbers
        cdef Request *request
        cdef Request refused
        link.offers += 1
        exchange(&link.state.slot.unclaimed, link.offers * ONE_OFFER + chunks)
        for index in range(chunks - 1, chunks // 2 - 1, -1):
            at = index * CHUNK
            request = self.claim(link, transfer.kind, transfer.area, transfer.target.address + start + at,
                                 min(size - at, <i64>CHUNK), sizeof(Source))
            request.flags = PULLED | ACKNOWLEDGE
            (<Source *>(request + 1))[0] = Source(pid, local.address + start + at, link.offers)
            link.expect(local.owner, 0)
            numbers[index] = link.commit(request, 0)
        link.send()
        while claim_chunk(link.state.slot, link.offers):
            copy_part(direct, transfer, start + ours * CHUNK, min(size - ours * CHUNK, <i64>CHUNK))
            ours += 1
        if ours < chunks:
            self.wait_for(QUICK, numbers[ours])
            if link.take_rejection(OFFERS, &refused):  # the same copy from here will succeed, or say why not
                copy_part(direct, transfer, start + ours * CHUNK, size - ours * CHUNK)
        return 0

    cdef bint can_pull(self, Link link) except -1:
        cdef Atomic answer
        cdef Request *request
        if not self.may_pull:
            return False
        if link.can_pull is None:
            answer = Atomic.__new__(Atomic)
            answer.key = now()  # a word that no other process would have at that address
            request = self.claim(link, REQUEST_CAN_PULL, Area(0, 0), 0, answer.key, sizeof(Source))
            (<Source *>(request + 1))[0] = Source(pid, <i64>&answer.key, 0)
            self.wait_for(QUICK, self.commit_question(link, request, answer, &answer.old, sizeof(i64)))
            link.can_pull = answer.old == 1
        return link.can_pull

    cdef int let_pull(self, Link link, const Transfer *transfer) except -1:
        cdef Run[MAX_RUNS] runs
        cdef Fragment fragment
        cdef Cursor target
        cdef Request *request
        cdef Lane *lane = &self.lanes[QUICK]
        cdef i64 budget = element_budget(transfer.operator, &transfer.target, PULLED_FRAGMENT)
        cdef i64 address = transfer.source.address
        rewind(&target, &transfer.target)
        while target.left:
            advance(&target, budget, &fragment, runs, MAX_RUNS)
            request = self.claim_fragment(link, transfer, &fragment, sizeof(Source))
            request.flags |= PULLED
            (<Source *>data_of(request))[0] = Source(pid, address, 0)
            address += fragment.bytes
            link.expect(transfer.source.owner, 0)
            lane.transfer = lane.buffer = link.commit(request, 0)
            if address == transfer.source.address + fragment.bytes or not target.left:
                link.send()
        return 0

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

    cdef int fragments(self, Link link, Lane *lane, const Transfer *transfer) except -1:
        cdef Run[MAX_RUNS] runs
        cdef Fragment fragment
        cdef Cursor target, source, result
        cdef Request *request
        cdef char *data
        cdef const char *compare = transfer.compare
        cdef bint fetches = transfer.result.bytes > 0, in_place
        cdef i64 copies = transfer.source.bytes > 0, budget = link.state.stream.fragment, size, began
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
            in_place = (
                self.has_bulk and copies == 1 and not fetches and not source.shape and size >= FROM_ITS_PLACE
                and size % 8 == 0
            )
            request = self.claim_fragment(link, transfer, &fragment, 0 if in_place else padded(copies * size))
            request.flags |= FETCH * fetches
            data = data_of(request)
            if in_place:
                request.flags |= ACKNOWLEDGE * (target.left == 0)  # it leaves at once, too soon for a flush to ride
                link.expect(transfer.source.owner, 0)
                link.state.stream.body, link.state.stream.body_left = <char *>source.address, size
                source.address += size
            elif copies and source.shape:
                pack(&source, data, size)
            elif copies:
                began = now() if self.may_pull and size >= TIMED_FROM else 0
                copy(data, <char *>source.address, size)
                if began:
                    note_cost(&link.filling_cost, began, size)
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
                if lane.accumulate <= link.state.acknowledged:
                    lane.low, lane.high = INT64_MAX, INT64_MIN
                lane.low, lane.high = min(lane.low, transfer.target.low), max(lane.high, transfer.target.high)
                lane.accumulate = lane.transfer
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
            if self.is_pending(lane, self.lanes[lane].transfer):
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
        if kind == REQUEST_SWAP:
            (<i64 *>(request + 1))[0] = expected
        atomic.key, atomic.number = area.key, self.commit_question(link, request, atomic, &atomic.old, sizeof(i64))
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

    cdef bint signal_outcome(self, Area area, i64 offset, i64 failure) except -1:
        if self.is_pending(QUICK, self.lanes[QUICK].buffer):  # a result may be bound for memory that peers read next
            return False
        if self.bulk is not None and (
            self.is_pending(BULK, self.lanes[BULK].transfer) or self.bulk.state.rejection_count
        ):
            return False
        cdef Link link = self.link(QUICK)
        if link.state.data_key != self.key or self.is_pending(QUICK, link.state.other_data):
            return False  # a refusal in another window would count too
        cdef Request *request = self.claim(link, REQUEST_NOTIFY, area, offset, failure, 0)
        request.blocks = link.state.sent - link.state.acknowledged
        if link.has_rejection(self.key):
            request.kind = REQUEST_ADD
        self.lanes[QUICK].transfer = link.commit(request, 0)
        return True

    cdef int send(self) except -1:
        if self.quick is not None:
            self.quick.send()
        return 0

    cdef bint look_up(self, Area area, i64 offset, Region *region) except -1:
        cdef bytearray answer = bytearray(sizeof(Region))  # outlives an interrupted wait
        cdef Link link = self.link(QUICK)
        self.key = area.key
        cdef Request *request = self.claim(link, REQUEST_LOOK_UP, area, offset, 0, 0)
        self.wait_for(QUICK, self.commit_question(link, request, answer, <char *>answer, sizeof(Region)))
        memcpy(region, <char *>answer, sizeof(Region))
        return region.size > 0
