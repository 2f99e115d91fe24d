"""The endpoint of `fifo` and `tcp`, and the base of the host's and of `ofi`'s: it turns transfers into requests.

Over a network there are two lanes, each a link, so that small operations don't queue behind bulk data.
"""

from cpython.ref cimport PyObject
from libc.errno cimport ENOMEM
from libc.stdint cimport INT64_MAX, INT64_MIN
from libc.string cimport memcpy

from osc_rdma._datatypes.layout cimport MAX_RUNS, Cursor, Fragment, Run, copy, pack
from osc_rdma._datatypes.reduction cimport element_budget
from osc_rdma._system.atomics cimport peek, poke, release
from osc_rdma._system.wait cimport Waiter
from osc_rdma._transports.endpoint cimport (
    Completion, Part, add_to_statistic, count_transfer, empty_mark, fail, wait_for,
)
from osc_rdma._transports.handlers cimport TABLE_CALL
from osc_rdma._transports.keeper cimport Kept, keep, let_go, new_block
from osc_rdma._transports.messages.format cimport (
    ACKNOWLEDGE, FETCH, INDEXED, NO_PLACE, RECALLED, REQUEST_ADD, REQUEST_CANCEL, REQUEST_LOCK, REQUEST_LOOK_UP,
    REQUEST_NOTIFY, REQUEST_SWAP, STREAMED, WITHDRAWN, Pattern, described, list_size, padded,
)
from osc_rdma._transports.messages.layout_cache cimport CacheEntry, Directory, directory_for, find_place, take_place
from osc_rdma._transports.messages.link cimport (
    Expected, Link, claim, commit, expect, lock_for_request, poll, poll_for_grant, pop_rejection, remove_grant,
    send_now, thread_mark,
)
from osc_rdma._transports.messages.replies cimport rejection_of
from osc_rdma._transports.messages.stream cimport lend_pages
from osc_rdma._transports.transfer cimport (
    ACCUMULATE, APPLY, DONE, FAILED, NEEDS_PYTHON, NO_CREDIT, NOT_CONNECTED, QUEUED, Grant, Mark, holds_gil,
    is_contiguous, next_fragment, pass_fragment,
)

from mpi4py import MPI

from osc_rdma._system.errors import Error

cdef enum:
    BULK_BYTES = 32768
    STRIDED_IN_RING = 8192  # bytes in a fragment: one side gathers the next while the other scatters this one
    FROM_ITS_PLACE = 16384  # bytes, from which a socket takes a fragment's data without a copy


cdef class ActiveMessages(Endpoint):
    """`dial(lane)` gives the link of a lane, of which there are `lanes`."""

    def __init__(self, transport, int rank, dial, int lanes):
        Endpoint.__init__(self, transport, rank)
        self.dial, self.links, self.has_bulk = dial, [], lanes > 1

    cdef int connect(self, Transfer *transfer) except -1 nogil:
        return self.connect_lane(transfer.awaited.lane) if holds_gil(transfer) else NEEDS_PYTHON

    cdef int connect_lane(self, int lane) except -1 with gil:
        cdef Link link = self.dial(lane)
        self.links.append(link)
        if lane == BULK:
            lend_pages(&link.state.stream)
        release(<i64 *>&self.lanes[lane].link, <i64>link.state)
        return DONE

    cdef Status submit(self, Transfer *transfer) noexcept nogil:
        cdef int lane = self.has_bulk and transfer.target.bytes >= BULK_BYTES
        cdef const Lane *other = &self.lanes[1 - lane]
        empty_mark(&transfer.awaited, lane)
        if self.link_of(lane) == NULL:
            return NOT_CONNECTED
        # Two accumulates on the same bytes must not pass each other.
        if transfer.kind >= ACCUMULATE and not transfer.advance.done:
            if transfer.target.low < peek(&other.high) and peek(&other.low) < transfer.target.high:
                transfer.awaited.numbers[1 - lane] = acquire(&other.accumulate)
                if self.is_pending(1 - lane, transfer.awaited.numbers[1 - lane]):
                    return NO_CREDIT
        poke(&self.key, transfer.aim.remote.key)
        cdef Status status = self.submit_fragments(transfer, lane)
        if status == QUEUED and transfer.notify:
            status = self.submit_notification(transfer, lane)
        if status == QUEUED:
            count_transfer(&self.counts, transfer)
        return status

    cdef Status submit_fragments(self, Transfer *transfer, int lane) noexcept nogil:
        cdef LinkState *link = self.link_of(lane)
        cdef Run[MAX_RUNS] runs
        cdef Fragment fragment
        cdef Cursor after
        cdef Request *request
        cdef bint fetches = transfer.result.bytes > 0, in_place, is_last
        cdef bint streams = lane == BULK and transfer.kind < ACCUMULATE and is_contiguous(transfer)
        cdef i64 copies = (transfer.source.bytes > 0) + (transfer.compare != NULL)
        cdef i64 budget = transfer.target.bytes if streams else fragment_budget(link, transfer, copies)
        while transfer.advance.done < transfer.target.bytes:
            next_fragment(transfer, &after, budget, &fragment, runs, True)
            is_last = transfer.advance.done + fragment.bytes == transfer.target.bytes
            in_place = (
                self.has_bulk and copies == 1 and not fetches and not transfer.source.shape
                and (streams or (fragment.bytes >= FROM_ITS_PLACE and fragment.bytes % 8 == 0))
            )
            request = claim_fragment(link, transfer, &fragment, 0 if in_place else padded(copies * fragment.bytes))
            if request == NULL:
                return NO_CREDIT
            request.flags |= FETCH * fetches | STREAMED * streams
            if self.has_bulk and is_last and transfer.target.bytes >= FROM_ITS_PLACE and not transfer.notify:
                request.flags |= ACKNOWLEDGE  # it leaves at once, too soon for a flush to ride
            link.more_follows = not is_last
            add_operands(link, request, transfer, in_place)
            count_in(&self.lanes[lane], link, transfer, uses_buffer=fetches or in_place)
            pass_fragment(transfer, &after, &fragment)
            commit(link, request, holds_gil(transfer))
        if streams and fetches:
            send_now(link)
        return QUEUED

    cdef Status submit_notification(self, Transfer *transfer, int lane) noexcept nogil:
        """Behind the transfer's requests, of which the target must have refused none."""
        cdef LinkState *link = self.link_of(lane)
        lock_for_request(link, holds_gil(transfer))
        cdef Request *request = claim(link, sizeof(Request))
        if request == NULL:
            transfer.awaited.room = sizeof(Request)
            return NO_CREDIT
        request.kind, request.key, request.offset = REQUEST_NOTIFY, transfer.counters.key, transfer.notify
        request.blocks = min(link.sent + 1 - transfer.advance.first, 0xffff) if transfer.advance.first else 0
        request.thread = thread_mark()
        count_in(&self.lanes[lane], link, NULL, uses_buffer=False)
        commit(link, request, False)
        send_now(link)
        transfer.notify = 0
        return QUEUED

    cdef void mark(self, Mark *mark) noexcept nogil:
        mark.numbers[QUICK], mark.numbers[BULK] = self.newest(QUICK, mark.local), self.newest(BULK, mark.local)

    cdef Status flush(self, const Mark *mark, bint has_gil, Waiter *waiter) noexcept nogil:
        cdef Status status = DONE, found
        cdef LinkState *link
        cdef i64 number, room
        cdef int lane
        for lane in range(2):
            number, room, link = mark.numbers[lane], mark.room * (lane == mark.lane), self.link_of(lane)
            if not (number or room):
                continue
            if waiter and not waiter.turns:
                add_to_statistic(&self.counts.waits, self.is_pending(lane, number))
            found = poll(link, number, room, has_gil, waiter if status == DONE else NULL, self.progress.oversubscribed)
            if found > NO_CREDIT:
                poke(&self.error, peek(&link.stream.error))
            status = max(status, found)
        return status

    cdef int descriptor(self, Part part) noexcept:
        return self.link_of(part.mark.lane).stream.fd

    cdef bint has_rejections(self) noexcept nogil:
        cdef LinkState *quick = self.link_of(QUICK)
        cdef LinkState *bulk = self.link_of(BULK)
        return (quick and peek(&quick.rejection_count)) or (bulk and peek(&bulk.rejection_count))

    cdef bint take_rejection(self, Part part, i64 *low, i64 *high) noexcept:
        cdef Request request
        cdef bint found = False
        cdef int lane
        for lane in range(2):
            if part is None or lane == part.mark.lane:
                found |= pop_rejection(self.link_of(lane), peek(&self.key) if part is None else -part.first, &request)
        if found:
            low[0], high[0] = request.offset, request.offset + request.size
        return found

    cdef int send(self) except -1:
        if self.link_of(QUICK):
            send_now(self.link_of(QUICK))
        if self.is_busy(BULK):
            send_now(self.link_of(BULK))
        return 0

    # Single requests, for callers that wait.

    cdef int wait_until(self, int lane, i64 number, bint has_gil) except -1 nogil:
        cdef Mark mark
        empty_mark(&mark, lane).numbers[lane] = number
        return wait_for(self, &mark, has_gil)

    cdef int claim_waiting(self, int lane, int kind, Remote remote, i64 offset, i64 size, Request **request,
                           bint has_gil) except -1 nogil:
        cdef Mark mark
        if self.link_of(lane) == NULL and (not has_gil or self.connect_lane(lane)):
            return NEEDS_PYTHON
        empty_mark(&mark, lane).room = sizeof(Request) + sizeof(i64) * (kind == REQUEST_SWAP)
        while True:
            lock_for_request(self.link_of(lane), has_gil)
            request[0] = claim(self.link_of(lane), mark.room)
            if request[0]:
                request[0].kind, request[0].key, request[0].offset, request[0].size = kind, remote.key, offset, size
                return DONE
            if wait_for(self, &mark, has_gil):
                return NEEDS_PYTHON

    cdef Request *claim_word(self, int lane, int kind, Remote remote, i64 offset, i64 value) except NULL:
        cdef Request *request = NULL
        self.claim_waiting(lane, kind, remote, offset, value, &request, True)
        return request

    cdef Atomic atomic(self, int kind, Remote remote, i64 offset, i64 value, i64 expected):
        cdef Atomic atomic = Atomic.__new__(Atomic)
        cdef Request *request = self.claim_word(QUICK, kind, remote, offset, value)
        if kind == REQUEST_SWAP:
            (<i64 *>(request + 1))[0] = expected
        atomic.key = remote.key
        atomic.number = commit_question(self.link_of(QUICK), request, keep(<PyObject *>atomic, NULL), &atomic.old, 8)
        return atomic

    cdef Atomic fetch_add(self, Remote remote, i64 offset, i64 value):
        return self.atomic(REQUEST_ADD, remote, offset, value, 0)

    cdef Atomic compare_swap(self, Remote remote, i64 offset, i64 expected, i64 value):
        return self.atomic(REQUEST_SWAP, remote, offset, value, expected)

    cdef i64 finish(self, Atomic atomic) except? -1:
        cdef Request request
        self.wait_until(QUICK, atomic.number, True)
        if pop_rejection(self.link_of(QUICK), atomic.key, &request):
            raise freed_by(self.rank)
        return atomic.old

    cdef int signal(self, Remote remote, i64 offset, i64 value, bint ordered) except -1:
        cdef int lane = ordered and self.is_busy(BULK)
        if lane == BULK:
            self.wait_until(QUICK, self.newest(QUICK, False), True)
        cdef Request *request = self.claim_word(lane, REQUEST_ADD, remote, offset, value)
        if ordered:
            count_in(&self.lanes[lane], self.link_of(lane), NULL, uses_buffer=False)
        commit(self.link_of(lane), request, True)
        return 0

    cdef bint signal_outcome(self, Remote remote, i64 offset, i64 failure) except -1:
        cdef LinkState *link = self.link_of(QUICK)
        if link == NULL or self.is_busy(BULK) or (self.link_of(BULK) and peek(&self.link_of(BULK).rejection_count)):
            return False
        if self.is_pending(QUICK, self.newest(QUICK, True)):  # a result may be bound for memory that peers read next
            return False
        if link.data_key != self.key or self.is_pending(QUICK, link.other_data):
            return False  # a refusal in another window would count too
        cdef Request *request = self.claim_word(QUICK, REQUEST_NOTIFY, remote, offset, failure)
        request.blocks = link.sent - link.acknowledged
        if rejection_of(link, self.key):
            request.kind = REQUEST_ADD
        count_in(&self.lanes[QUICK], link, NULL, uses_buffer=False)
        commit(link, request, True)
        return True

    cdef int ask_for_lock(self, Remote remote, int wish, Grant *grant) except -1:
        cdef Request *request = self.claim_word(QUICK, REQUEST_LOCK, remote, 0, 0)
        cdef LinkState *link = self.link_of(QUICK)
        request.index = wish
        grant[0], link.grants = Grant(link.sent + 1, 0, link.grants), grant
        commit(link, request, True)
        add_to_statistic(&self.counts.waits, 1)
        return 0

    cdef bint is_granted(self, const Grant *grant, Waiter *waiter) except -1:
        cdef Status status = poll_for_grant(self.link_of(QUICK), grant, waiter, self.progress.oversubscribed)
        if status > NO_CREDIT:
            fail(status, self.rank, peek(&self.link_of(QUICK).stream.error), NULL, True)
        if status == DONE and grant.outcome == WITHDRAWN:
            raise freed_by(self.rank)
        return status == DONE

    cdef void forget_grant(self, const Grant *grant) noexcept:
        remove_grant(self.link_of(QUICK), grant)

    cdef int cancel_lock(self, Remote remote, int wish, i64 number) except -1:
        cdef Request *request = self.claim_word(QUICK, REQUEST_CANCEL, remote, number, 0)
        request.index = wish
        commit(self.link_of(QUICK), request, True)
        send_now(self.link_of(QUICK))
        return 0

    cdef int look_up(self, Remote remote, i64 offset, Region *region, bint has_gil) except -1 nogil:
        return self.ask_for_region(remote, offset, 0, region, has_gil)

    cdef int ask_for_region(self, Remote remote, i64 offset, int flags, Region *region, bint has_gil) except -1 nogil:
        cdef Request *request
        cdef i64 number
        cdef Kept answer = new_block(sizeof(Region))
        if answer.owner == NULL:
            return fail(FAILED, self.rank, ENOMEM, NULL, has_gil)
        (<Region *>answer.owner)[0] = Region(0, 0, 0, 0, 0)  # stands if the request is refused
        poke(&self.key, remote.key)
        try:
            if self.claim_waiting(QUICK, REQUEST_LOOK_UP, remote, offset, 0, &request, has_gil):
                return NEEDS_PYTHON
            request.flags = flags
            number = commit_question(
                self.link_of(QUICK), request, keep(answer.owner, answer.keeper), answer.owner, sizeof(Region))
            if self.wait_until(QUICK, number, has_gil):
                return NEEDS_PYTHON
            region[0] = (<Region *>answer.owner)[0]
        finally:
            let_go(answer, has_gil)
        return DONE


cdef object freed_by(int rank):
    return Error(MPI.ERR_WIN, f"rank {rank} has freed the window")


cdef inline i64 commit_question(LinkState *link, Request *request, Kept kept, void *answer, i64 size) noexcept nogil:
    request.flags |= FETCH
    cdef Expected *expected = expect(link, kept, size, 0)
    expected.result.shape, expected.result.address, expected.may_be_short = NULL, <i64>answer, False
    return commit(link, request, False)


cdef inline i64 fragment_budget(const LinkState *link, const Transfer *transfer, i64 copies) noexcept nogil:
    cdef i64 budget = link.stream.fragment
    if link.slot and not is_contiguous(transfer):
        budget = min(budget, <i64>STRIDED_IN_RING)
    if transfer.kind < ACCUMULATE or 2 * transfer.target.bytes <= budget:
        return budget
    return element_budget(transfer.operator, budget // max(copies, 1))


cdef inline Request *claim_fragment(LinkState *link, Transfer *transfer, const Fragment *fragment,
                                    i64 extra) noexcept nogil:
    """Claim a request and describe the fragment's blocks in it, unless the target remembers them."""
    lock_for_request(link, holds_gil(transfer))
    cdef Directory *directory = directory_for(&link.stream, fragment)
    cdef CacheEntry *place = find_place(directory, fragment) if directory else NULL
    cdef Request head = Request(
        transfer.kind, INDEXED * (fragment.offsets != NULL) | RECALLED * (place != NULL), fragment.blocks, 0, 0, 0,
        thread_mark() if transfer.notify else 0, transfer.aim.remote.key, fragment.address, fragment.bytes)
    cdef i64 size = sizeof(Request) + described(&head) + extra
    cdef Request *request = claim(link, size)
    if request == NULL:
        transfer.awaited.room = size
        return NULL
    request[0] = head
    transfer.advance.first = transfer.advance.first or link.sent + 1
    if transfer.kind >= ACCUMULATE:
        request.op, request.type = transfer.operator.op, transfer.operator.type
        request.index = transfer.handler if transfer.kind == APPLY else transfer.operator.index
    if not fragment.blocks:
        return request
    cdef Pattern *pattern = <Pattern *>(request + 1)
    if not place:
        memcpy(pattern + 1, <void *>fragment.offsets if fragment.offsets else <void *>fragment.runs, list_size(request))
        place = take_place(directory, fragment) if directory else NULL
    pattern[0] = Pattern(fragment.repeats, fragment.step, place - &directory.places[0] if place else NO_PLACE)
    return request


cdef inline void add_operands(LinkState *link, Request *request, Transfer *transfer, bint in_place) noexcept nogil:
    """Give the claimed request its data, and say where its answer goes."""
    cdef char *data = <char *>(request + 1) + described(request)
    cdef i64 done = transfer.advance.done, size = request.size
    cdef bint fetches = transfer.result.bytes > 0
    if in_place:
        link.stream.body, link.stream.body_left = <char *>transfer.source.address + done, size
    elif transfer.source.shape:
        pack(&transfer.cursors.source, data, size)
    elif transfer.source.bytes:
        copy(data, <char *>transfer.source.address + done, size)
    if transfer.compare:
        memcpy(data + size, transfer.compare + done, size)
    cdef bint is_followed = transfer.completion and (fetches or in_place or not (<Completion>transfer.completion).local)
    if not (fetches or in_place or is_followed):
        return
    cdef PyObject *owner = transfer.result.owner if fetches else transfer.source.owner if in_place else NULL
    cdef Expected *expected = expect(
        link, keep(owner, transfer.keeper), size * fetches, transfer.advance.first * is_followed)
    expected.may_be_short = transfer.handler == TABLE_CALL
    if is_followed:
        transfer.advance.last = expected.number
    if transfer.result.shape:
        expected.result = transfer.cursors.result
        if done + size < transfer.target.bytes:
            pack(&transfer.cursors.result, NULL, size)
    elif fetches:
        expected.result.shape, expected.result.address = NULL, transfer.result.address + done
        expected.streamed = request.flags & STREAMED


cdef inline void count_in(Lane *lane, LinkState *link, const Transfer *transfer, bint uses_buffer) noexcept nogil:
    """Make the claimed request one that flushes wait for. `transfer` is null for a signal."""
    cdef i64 number = link.sent + 1
    cdef bint is_first = lane.accumulate <= link.acknowledged
    release(&lane.transfer, number)
    if uses_buffer:
        release(&lane.buffer, number)
    if transfer and transfer.kind >= ACCUMULATE:
        poke(&lane.low, min(INT64_MAX if is_first else lane.low, transfer.target.low))
        poke(&lane.high, max(INT64_MIN if is_first else lane.high, transfer.target.high))
        release(&lane.accumulate, number)
