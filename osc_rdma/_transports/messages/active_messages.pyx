"""The endpoint of `fifo` and `tcp`, and the base of `ofi`'s: it turns transfers into requests.

Over a network there are two lanes, each a link, so that small operations don't queue behind bulk data.
"""

from libc.string cimport memcpy

from osc_rdma._datatypes.layout cimport MAX_RUNS, OP_SWAP_IF_EQUAL, Run, advance_compactly, copy, pack, rewind
from osc_rdma._datatypes.reduction cimport element_budget
from osc_rdma._transports.endpoint cimport Part, add_to_statistic
from osc_rdma._transports.messages.format cimport (
    ACKNOWLEDGE, INDEXED, NO_PLACE, RECALLED, REQUEST_ADD, REQUEST_LOOK_UP, REQUEST_NOTIFY, REQUEST_SWAP, STREAMED,
    Pattern, list_size, padded,
)
from osc_rdma._transports.messages.layout_cache cimport Directory, CacheEntry, directory_for, find_place, take_place
from osc_rdma._transports.messages.link cimport (
    CREDITS, Expected, commit_small, send_now, thread_mark, try_ask, try_claim, try_wait_for,
)
from osc_rdma._transports.messages.stream cimport lend_pages
from osc_rdma._transports.transfer cimport PUT, Keeper, is_contiguous

from mpi4py import MPI

from osc_rdma._system.errors import Error

cdef enum:
    BULK_BYTES = 32768
    STRIDED_IN_RING = 8192  # bytes in a fragment: one side gathers the next while the other scatters this one
    FROM_ITS_PLACE = 16384  # bytes, from which a socket takes a fragment's data without a copy


cdef class ActiveMessages(Endpoint):
    """`connect(lane)` gives the link of a lane, of which there are `lanes`."""

    def __init__(self, transport, int rank, connect, int lanes):
        Endpoint.__init__(self, transport, rank)
        self.progress, self.connect, self.has_bulk = transport.team, connect, lanes > 1

    cdef Link link(self, int lane):
        cdef Link link = self.bulk if lane else self.quick
        if link is not None:
            return link
        link = self.connect(lane)
        if lane == QUICK:
            self.quick = link
        else:
            self.bulk = link
            lend_pages(&link.state.stream)
        release(<i64 *>&self.lanes[lane].link, <i64>link.state)
        return link

    cdef int wait_for(self, int lane, i64 number) except -1:
        if number:
            add_to_statistic(&self.waits, self.is_pending(lane, number))
            self.link(lane).wait_for(number, self.progress, self.rank)
        return 0

    cdef bint try_start(self, const Transfer *transfer, const Keeper *keeper) noexcept nogil:
        """A transfer that fits in one request."""
        cdef LinkState *link = self.state_of(QUICK)
        cdef i64 size = transfer.target.bytes
        cdef i64 carried = transfer.source.bytes + (size if transfer.compare else 0)
        if link == NULL or size >= FROM_ITS_PLACE or max(size, carried) > link.stream.fragment:
            return False
        if self.is_pending(BULK, self.accumulate_to_follow(QUICK, transfer)):
            return False
        cdef Request *request = self.claim_soon(link, sizeof(Request) + padded(carried), keeper == NULL)
        if request == NULL:
            return False
        poke(&self.key, transfer.remote.key)
        request.kind, request.key = transfer.kind, transfer.remote.key
        request.offset, request.size = transfer.target.address, size
        if transfer.kind == ACCUMULATE:
            set_operator(request, transfer.operator)
        if transfer.notify:
            request.thread = thread_mark()
        if transfer.source.bytes:
            copy(request + 1, <char *>transfer.source.address, size)
        if transfer.compare:
            memcpy(<char *>(request + 1) + size, transfer.compare, size)
        if transfer.result.bytes:
            request.flags = FETCH
            rewind(&expect(link, transfer.result.owner, keeper, size).result, &transfer.result)
        count_in(&self.lanes[QUICK], link, transfer, uses_buffer=transfer.result.bytes > 0)
        cdef i64 before = link.sent
        commit_small(link, request)
        if not transfer.notify:
            return True
        request = self.claim_soon(link, sizeof(Request), keeper == NULL)
        if request:
            self.commit_notification(QUICK, request, transfer, before)
        return request != NULL

    cdef Request *claim_soon(self, LinkState *link, i64 size, bint has_gil) noexcept nogil:
        """Null if the link stays full. A caller that has the GIL does its waiting in `Link.claim`."""
        cdef Request *request = try_claim(link, size, has_gil)
        if request or has_gil:
            return request
        cdef i64 sent = peek(&link.sent), oldest = peek(&link.acknowledged) + 1
        if try_wait_for(link, min(max(oldest, sent - CREDITS // 2), sent), self.progress.oversubscribed):
            return try_claim(link, size, has_gil)
        return NULL

    cdef void commit_notification(self, int lane, Request *request, const Transfer *transfer,
                                  i64 before) noexcept nogil:
        """`before` is the number of a request that precedes all of the transfer's."""
        cdef LinkState *link = self.state_of(lane)
        request.kind, request.key, request.offset = REQUEST_NOTIFY, transfer.counters.key, transfer.notify
        request.blocks = min(link.sent - before, 0xffff)
        request.thread = thread_mark()
        count_in(&self.lanes[lane], link, NULL, uses_buffer=False)
        commit_small(link, request)
        send_now(link)

    cdef bint try_flush(self, bint local, bint waits) noexcept nogil:
        cdef LinkState *link
        cdef i64 number
        cdef int lane
        for lane in range(2):
            number = self.newest(lane, local)
            link = self.state_of(lane)
            if waits and link:
                add_to_statistic(&self.waits, self.is_pending(lane, number))
                if not try_wait_for(link, number, self.progress.oversubscribed) or peek(&link.rejection_count):
                    return False
            elif self.is_pending(lane, number) and try_ask(link, number, False):
                send_now(link)
        return waits

    cdef int start(self, Transfer *transfer) except -1:
        cdef int lane = self.has_bulk and transfer.target.bytes >= BULK_BYTES
        cdef Link link = self.link(lane)
        poke(&self.key, transfer.remote.key)
        self.wait_for(1 - lane, self.accumulate_to_follow(lane, transfer))
        cdef i64 before = peek(&link.state.sent)
        if lane == BULK and transfer.kind != ACCUMULATE and is_contiguous(transfer):
            self.stream(link, transfer)
        else:
            self.fragments(link, &self.lanes[lane], transfer)
        if transfer.notify:
            self.commit_notification(lane, link.claim(sizeof(Request), self.progress, self.rank), transfer, before)
        return 0

    cdef int follow(self, const Transfer *transfer, int lane, i64 number) except -1:
        """A part stands for requests with consecutive numbers."""
        cdef Completion completion = <Completion>transfer.completion
        cdef Part part = completion.parts
        if part is None or part.endpoint is not self or part.lane != lane or part.last != number - 1:
            part = completion.add(self)
            part.lane, part.first = lane, number
        part.last = number
        return 0

    cdef int stream(self, Link link, const Transfer *transfer) except -1:
        cdef i64 size = transfer.target.bytes
        cdef Request *request = self.claim(link, transfer.kind, transfer.remote, transfer.target.address, size, 0)
        cdef Expected *expected
        if transfer.kind == PUT:
            request.flags = STREAMED if transfer.notify else STREAMED | ACKNOWLEDGE  # a notified one needs no flush
            expect(link.state, transfer.source.owner, NULL, 0)
            link.state.stream.body, link.state.stream.body_left = <char *>transfer.source.address, size
        else:
            request.flags = STREAMED | FETCH
            expected = expect(link.state, transfer.result.owner, NULL, size)
            expected.streamed, expected.result.address = True, transfer.result.address
        count_in(&self.lanes[BULK], link.state, transfer, uses_buffer=True)
        self.commit_fragment(link, request, transfer, size, uses_buffer=True)
        if transfer.kind != PUT:
            send_now(link.state)
        return 0

    cdef int fragments(self, Link link, Lane *lane, const Transfer *transfer) except -1:
        cdef Run[MAX_RUNS] runs
        cdef Fragment fragment
        cdef Cursor target, source, result
        cdef Request *request
        cdef char *data
        cdef const char *compare = transfer.compare
        cdef bint fetches = transfer.result.bytes > 0, in_place, awaits_flush
        cdef i64 copies = transfer.source.bytes > 0, budget = link.state.stream.fragment, size
        if link.state.slot and (transfer.target.shape or transfer.source.shape or transfer.result.shape):
            budget = min(budget, <i64>STRIDED_IN_RING)
        rewind(&target, &transfer.target)
        rewind(&source, &transfer.source)
        rewind(&result, &transfer.result)
        if transfer.kind == ACCUMULATE:
            copies += transfer.operator.op == OP_SWAP_IF_EQUAL
            if target.left > 16 or target.shape:
                budget = element_budget(transfer.operator, budget // max(copies, 1))
        while target.left:
            advance_compactly(&target, budget, &fragment, runs, True)
            size = fragment.bytes
            in_place = (
                self.has_bulk and copies == 1 and not fetches and not source.shape and size >= FROM_ITS_PLACE
                and size % 8 == 0
            )
            request = self.claim_fragment(link, transfer, &fragment, 0 if in_place else padded(copies * size))
            request.flags |= FETCH * fetches
            awaits_flush = not (fetches or target.left or transfer.notify)
            if self.has_bulk and awaits_flush and transfer.target.bytes >= FROM_ITS_PLACE:
                request.flags |= ACKNOWLEDGE  # it leaves at once, too soon for a flush to ride
            link.state.more_follows = target.left > 0
            data = data_of(request)
            if in_place:
                expect(link.state, transfer.source.owner, NULL, 0)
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
                expect(link.state, transfer.result.owner, NULL, size).result = result
                if target.left:
                    pack(&result, NULL, size)
            count_in(lane, link.state, transfer, uses_buffer=fetches or in_place)
            self.commit_fragment(link, request, transfer, size, uses_buffer=fetches or in_place)
        return 0

    cdef Request *claim_blocks(self, Link link, const Transfer *transfer, const Fragment *fragment,
                               i64 extra) except NULL:
        """Claim a request and describe the fragment's blocks in it, unless the target remembers them."""
        cdef Directory *directory = directory_for(&link.state.stream, fragment)
        cdef CacheEntry *place = find_place(directory, fragment) if directory else NULL
        cdef Request *request
        cdef Request head
        head.blocks, head.flags = fragment.blocks, INDEXED if fragment.offsets else 0
        if place:
            head.flags |= RECALLED
            place.users += 1
        try:
            request = self.claim(
                link, transfer.kind, transfer.remote, fragment.address, fragment.bytes, described(&head) + extra)
        finally:
            if place:
                place.users -= 1
        request.blocks, request.flags = head.blocks, head.flags
        cdef Pattern *pattern = <Pattern *>(request + 1)
        if not place:
            memcpy(pattern + 1, <void *>fragment.offsets if fragment.offsets else <void *>fragment.runs,
                   list_size(request))
            place = take_place(directory, fragment) if directory else NULL
        pattern[0] = Pattern(fragment.repeats, fragment.step, place - &directory.places[0] if place else NO_PLACE)
        return request

    cdef int flush(self, Completion completion) except -1:
        cdef Part part
        cdef i64 number
        cdef int lane
        for lane in range(2):
            number = self.newest(lane, completion.local)
            if self.is_pending(lane, number):
                part = completion.add(self)
                part.lane, part.last = lane, number
            else:
                self.wait_for(lane, number)  # which only lets go of the buffers
        return 0

    cdef int push(self, Part part, bint local) except -1:
        if self.is_pending(part.lane, part.last):
            self.link(part.lane).request_acknowledgement(part.last, self.progress, self.rank)
            send_now(self.state_of(part.lane))
        return 0

    cdef bint drive(self, Part part, Completion completion, bint block) except -1:
        cdef Request refused
        if block:
            self.wait_for(part.lane, part.last)
        elif not self.link(part.lane).has_served(part.last, self.rank):
            return False
        if part.first and self.link(part.lane).take_followed(part.first, part.last, &refused):
            completion.refuse(self.rank, refused.offset, refused.offset + refused.size)
        return True

    cdef int descriptor(self, Part part) noexcept:
        return (self.bulk if part.lane else self.quick).state.stream.fd

    cdef bint take_rejection(self, i64 *low, i64 *high) noexcept:
        cdef Request request
        cdef bint found = self.quick is not None and self.quick.take_rejection(peek(&self.key), &request)
        found |= self.bulk is not None and self.bulk.take_rejection(peek(&self.key), &request)
        if found:
            low[0], high[0] = request.offset, request.offset + request.size
        return found

    cdef Atomic atomic(self, int kind, Remote remote, i64 offset, i64 value, i64 expected):
        cdef Link link = self.link(QUICK)
        cdef Atomic atomic = Atomic.__new__(Atomic)
        cdef Request *request = self.claim(link, kind, remote, offset, value, sizeof(i64) * (kind == REQUEST_SWAP))
        if kind == REQUEST_SWAP:
            (<i64 *>(request + 1))[0] = expected
        atomic.key, atomic.number = remote.key, self.commit_question(link, request, atomic, &atomic.old, sizeof(i64))
        return atomic

    cdef Atomic fetch_add(self, Remote remote, i64 offset, i64 value):
        return self.atomic(REQUEST_ADD, remote, offset, value, 0)

    cdef Atomic compare_swap(self, Remote remote, i64 offset, i64 expected, i64 value):
        return self.atomic(REQUEST_SWAP, remote, offset, value, expected)

    cdef i64 finish(self, Atomic atomic) except? -1:
        cdef Request request
        self.wait_for(QUICK, atomic.number)
        if self.quick.take_rejection(atomic.key, &request):
            raise Error(MPI.ERR_WIN, f"rank {self.rank} has freed the window")
        return atomic.old

    cdef int signal(self, Remote remote, i64 offset, i64 value, bint ordered) except -1:
        cdef int lane = ordered and self.is_pending(BULK, self.newest(BULK, False))
        if lane == BULK:
            self.wait_for(QUICK, self.newest(QUICK, False))
        cdef Link link = self.link(lane)
        cdef Request *request = self.claim(link, REQUEST_ADD, remote, offset, value, 0)
        if ordered:
            count_in(&self.lanes[lane], link.state, NULL, uses_buffer=False)
        link.commit(request, 0)
        return 0

    cdef bint signal_outcome(self, Remote remote, i64 offset, i64 failure) except -1:
        if self.is_pending(QUICK, self.newest(QUICK, True)):  # a result may be bound for memory that peers read next
            return False
        if self.bulk is not None and (
            self.is_pending(BULK, self.newest(BULK, False)) or peek(&self.bulk.state.rejection_count)
        ):
            return False
        cdef Link link = self.link(QUICK)
        if link.state.data_key != self.key or self.is_pending(QUICK, link.state.other_data):
            return False  # a refusal in another window would count too
        cdef Request *request = self.claim(link, REQUEST_NOTIFY, remote, offset, failure, 0)
        request.blocks = link.state.sent - link.state.acknowledged
        if link.has_rejection(self.key):
            request.kind = REQUEST_ADD
        count_in(&self.lanes[QUICK], link.state, NULL, uses_buffer=False)
        link.commit(request, 0)
        return True

    cdef int send(self) except -1:
        if self.quick is not None:
            send_now(self.quick.state)
        if self.is_pending(BULK, self.newest(BULK, False)):
            send_now(self.bulk.state)
        return 0

    cdef bint look_up(self, Remote remote, i64 offset, Region *region) except -1:
        return self.ask_for_region(remote, offset, 0, region)

    cdef bint ask_for_region(self, Remote remote, i64 offset, int flags, Region *region) except -1:
        cdef bytearray answer = bytearray(sizeof(Region))  # outlives an interrupted wait
        cdef Link link = self.link(QUICK)
        poke(&self.key, remote.key)
        cdef Request *request = self.claim(link, REQUEST_LOOK_UP, remote, offset, 0, 0)
        request.flags = flags
        self.wait_for(QUICK, self.commit_question(link, request, answer, <char *>answer, sizeof(Region)))
        memcpy(region, <char *>answer, sizeof(Region))
        return region.size > 0
