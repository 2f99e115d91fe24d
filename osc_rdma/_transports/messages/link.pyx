"""The origin's end of a link: one ordered stream of requests to another process. replies.pxd reads the answers.

Requests are batched. A batch leaves when it is large, when someone waits, or at the agent's next tick. The thread
that waits reads the replies itself, by `poll`, so a round trip involves no thread of this process but that one.
"""

cimport cython
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memset
from posix.unistd cimport write

from osc_rdma._memory.segments cimport forked
from osc_rdma._system cimport spin_lock
from osc_rdma._system.atomics cimport acquire, exchange, fence, fetch_add, load, now, peek, poke
from osc_rdma._system.event_counts cimport ring_batches
from osc_rdma._system.gil cimport release_gil, take_gil_back
from osc_rdma._system.linux cimport POLLIN, POLLOUT, sched_getcpu
from osc_rdma._system.wait cimport stay_awake, watch
from osc_rdma._transports.keeper cimport collect_orphans, let_go
from osc_rdma._transports.messages.format cimport (
    ACKNOWLEDGE, FETCH, GOODBYE, REQUEST_APPLY, REQUEST_NOTHING, THREAD_MARKS, replies_of, requests_of,
)
from osc_rdma._transports.messages.port cimport ring_doorbell, wake
from osc_rdma._transports.messages.replies cimport expected_for, read_replies, rejection_of
from osc_rdma._transports.messages.stream cimport (
    close_stream, describe, has_rings, is_flushed, open_rings, open_stream, push, reserve_buffered,
    reserve_in_ring, retract,
)
from osc_rdma._transports.transfer cimport DONE, LOST, NO_CREDIT

cdef extern from * nogil:
    """
    static __thread int osc_thread_mark;
    """
    int own_mark "osc_thread_mark"

cdef enum:
    ASK_EVERY = 64       # requests, of which one asks for an acknowledgement
    LOW_WATER = 16       # credits left, from which each request does
    EAGER = 1024         # a larger record waits for room in the ring, and is not copied to the pending list
    RING_BATCH = 2048    # bytes
    RING_REPLIES = 8192  # bytes, which the target can be gathering while we make the next requests
    SOCKET_BATCH = 16384
    UNFINISHED_BATCH = 131072  # amid a transfer of many fragments, which would take a system call for every few
    PATIENCE = 8_000     # nanoseconds, with a target that is taken to attend to its rings
    TURNS_BEFORE_WAKING = 24  # a target that is between two waits of its own will be back sooner than its agent

cdef LinkState *links = NULL
cdef i64 links_lock = 0
cdef i64 marked_threads = 0


cdef int thread_mark() noexcept nogil:
    """Threads' requests interleave on a link. This tells a target whose notification a rejection must cancel.

    It is never 0. Marks come round again, and then a rejection may also cancel the other holder's notification.
    """
    global own_mark
    if not own_mark:
        own_mark = 1 + fetch_add(&marked_threads, 1) % (THREAD_MARKS - 1)
    return own_mark


cdef inline void lock(LinkState *link) noexcept nogil:
    spin_lock.lock(&link.lock)


cdef inline void unlock(LinkState *link) noexcept nogil:
    spin_lock.unlock(&link.lock)


cdef inline bint send_batch(LinkState *link) noexcept nogil:
    link.last, link.asked_for = NULL, 0
    cdef bint moved = push(&link.stream)
    if moved and link.port:
        poke(&ring_batches, peek(&ring_batches) + 1)
        link.must_wake = True
        fence()  # pairs with those in `rings.watch` and `agent.leave_waiter`: they see our tail, or we see their flag
        if not peek(&link.slot.is_watched):
            ring_doorbell(link.port, link.index)
    return moved


cdef inline void wake_target(LinkState *link, bint insists) noexcept nogil:
    """A target that attends to its rings is left to find the requests, until a poll or a tick insists."""
    if link.port == NULL or (not insists and peek(&link.port.is_attended)):
        return
    link.must_wake = False
    cdef i64 cpu = sched_getcpu() + 1
    if peek(&link.slot.origin_cpu) != cpu:
        poke(&link.slot.origin_cpu, cpu)
    wake(link.port, link.pipe)


cdef struct Turn:
    bint moved
    bint is_flushed
    int error


cdef Turn move_along(LinkState *link) noexcept nogil:
    """The link is locked, and this unlocks it."""
    cdef Turn turn
    turn.moved = not is_flushed(&link.stream) and send_batch(link)
    turn.moved |= read_replies(link)
    turn.is_flushed, turn.error = is_flushed(&link.stream), link.stream.error
    unlock(link)
    return turn


cdef inline bint has_work(LinkState *link) noexcept nogil:
    if link.stream.error or link.acknowledged == link.sent:
        return False
    return not is_flushed(&link.stream) or link.must_wake or link.acknowledged < link.asked


cdef inline bint ask_on_batch(LinkState *link) noexcept nogil:
    """Have the newest request ask for an acknowledgement, unless it has left."""
    if link.last:
        link.last.flags |= ACKNOWLEDGE
        poke(&link.asked, link.sent)
    return link.last != NULL


cdef bint tick() noexcept nogil:
    """Move along the links that their owners have left alone since the last tick. Say whether any has work left."""
    if not spin_lock.try_lock(&links_lock):
        return True
    cdef LinkState *link = links
    cdef bint unfinished = False
    while link:
        if peek(&link.waiters) or not spin_lock.try_lock(&link.lock):
            unfinished = True
        else:
            if has_work(link):
                unfinished = True
                ask_on_batch(link)  # or else a flush would need a message of its own
                send_batch(link)
                if link.seen_by_agent == link.sent:
                    read_replies(link)
                wake_target(link, True)
            link.seen_by_agent = link.sent
            unlock(link)
        link = link.next
    spin_lock.unlock(&links_lock)
    return unfinished


@cython.final
@cython.no_gc_clear
cdef class Link:
    """Serves all windows, and closes with its last reference. A failure is final: nothing is ever sent again."""

    def __cinit__(self):
        self.state = <LinkState *>calloc(1, sizeof(LinkState))
        if self.state:
            self.state.expected = <Expected *>malloc(CREDITS * sizeof(Expected))
        if self.state == NULL or self.state.expected == NULL:
            raise MemoryError("no memory for a link")
        self.state.stream.fd = -1

    def __dealloc__(self):
        cdef LinkState *link = self.state
        if link == NULL or forked:
            return
        withdraw(link)
        if link.stream.fd >= 0:
            say_goodbye(link)
        if link.stream.fragment:  # it has been opened
            send_batch(link)
        close_stream(&link.stream)
        link.answered = link.added
        release_owners(link, True)
        free(link.expected)
        free(link.rejections)
        free(link)

    @staticmethod
    def over_socket(int fd):
        cdef Link link = Link()
        if not open_stream(&link.state.stream, fd, NULL):
            raise MemoryError("no memory for a link")
        return publish(link)

    @staticmethod
    def over_rings(SlotClaim claim not None):
        cdef Link link = Link()
        cdef LinkState *state = link.state
        cdef i64 capacity = claim.port.capacity
        link.slot_claim, state.index = claim, claim.index
        state.port, state.pipe, state.slot = claim.port, claim.pipe, <Slot *>claim.slot_memory.address
        open_rings(&state.stream, requests_of(state.slot), replies_of(state.slot, capacity), capacity)
        return publish(link)

    @property
    def descriptor(self):
        return self.state.stream.fd

    def failure(self):
        """Why the link is broken, or None."""
        lock(self.state)
        return describe(move_along(self.state).error)

    def fail(self, int error):
        lock(self.state)
        self.state.stream.error = self.state.stream.error or error
        unlock(self.state)


cdef Link link_over_wire(Wire *wire):
    """The link closes the wire."""
    cdef Link link = Link()
    if not open_stream(&link.state.stream, -1, wire):
        raise MemoryError("no memory for a link")
    return publish(link)


cdef Link publish(Link link):
    global links
    spin_lock.lock(&links_lock)
    link.state.next, links = links, link.state
    spin_lock.unlock(&links_lock)
    return link


cdef void withdraw(LinkState *link) noexcept nogil:
    cdef LinkState **place = &links
    spin_lock.lock(&links_lock)
    while place[0] and place[0] != link:
        place = &place[0].next
    if place[0]:
        place[0] = link.next
    spin_lock.unlock(&links_lock)


cdef void say_goodbye(LinkState *link) noexcept nogil:
    """Without it, the target would take the closed connection for the loss of this process."""
    read_replies(link)  # closing a socket with unread data would reset it
    cdef Request *request = NULL if link.stream.error else <Request *>reserve_buffered(&link.stream, sizeof(Request))
    if request:
        memset(request, 0, sizeof(Request))
        request.kind, request.flags = REQUEST_NOTHING, GOODBYE


cdef inline void keep_ticking() noexcept nogil:
    if peek(&ticker.busy):
        return
    # The agent clears `busy` before each tick, and stops only if a tick finds nothing and `busy` is still clear.
    exchange(&ticker.busy, 1)
    if not load(&ticker.ticking) and not exchange(&ticker.ticking, 1):
        write(ticker.pipe, b"t", 1)


cdef inline void release_owners(LinkState *link, bint has_gil) noexcept nogil:
    """Let go of the buffers that are done with."""
    cdef Kept kept
    while peek(&link.released) < acquire(&link.answered):
        kept.owner = NULL
        lock(link)
        if link.released < link.answered:  # or another thread was quicker
            kept = link.expected[link.released % CREDITS].kept
            poke(&link.released, link.released + 1)
        unlock(link)  # first: dropping a reference may run code that comes back here
        let_go(kept, has_gil)


cdef void lock_for_request(LinkState *link, bint has_gil) noexcept nogil:
    """`claim` must follow."""
    release_owners(link, has_gil)
    lock(link)


cdef Request *claim(LinkState *link, i64 size) noexcept nogil:
    """The link stays locked until `commit`. Null, with the link unlocked, if there is no credit or no room."""
    cdef Stream *stream = &link.stream
    cdef char *record = NULL
    if link.sent - link.acknowledged < CREDITS and link.added - link.released < CREDITS and not stream.error:
        if has_rings(stream) and stream.outgoing.start == stream.outgoing.end:
            record = reserve_in_ring(stream, size)
        if record == NULL and (not has_rings(stream) or size <= EAGER):
            record = reserve_buffered(stream, size)
    if record == NULL:
        unlock(link)
        return NULL
    (<i64 *>(record + size - 8))[0] = 0  # padding carries no stale bytes
    memset(record, 0, sizeof(Request))
    return <Request *>record


cdef Expected *expect(LinkState *link, Kept kept, i64 size, i64 first) noexcept nogil:
    """Take over a reference, until the claimed request's reply of `size` bytes has come."""
    cdef Expected *expected = &link.expected[link.added % CREDITS]
    expected.number, expected.size, expected.first = link.sent + 1, size, first
    expected.streamed, expected.kept = False, kept
    link.added += 1
    link.asked_for += size
    return expected


cdef void keep_until(LinkState *link, i64 number, Kept kept, bint has_gil) noexcept nogil:
    """Take over a reference for an earlier request, which was expected without one."""
    lock(link)
    cdef Expected *expected = expected_for(link, number)
    if expected:
        expected.kept = kept
    unlock(link)
    if expected == NULL:
        let_go(kept, has_gil)


cdef inline bint enter_request(LinkState *link, Request *request) noexcept nogil:
    """Give the claimed request its number. Return whether the batch is due to leave."""
    cdef Stream *stream = &link.stream
    cdef i64 number = link.sent + 1
    poke(&link.sent, number)
    if number - link.asked >= ASK_EVERY or number - link.acknowledged > CREDITS - LOW_WATER:
        request.flags |= ACKNOWLEDGE
    if request.flags & (ACKNOWLEDGE | FETCH):
        poke(&link.asked, number)
    link.last = request
    if request.kind <= REQUEST_APPLY:
        if request.key != link.data_key:
            link.data_key, link.other_data = request.key, link.newest_data
        link.newest_data = number
    cdef i64 batch = UNFINISHED_BATCH if link.more_follows and not has_rings(stream) else SOCKET_BATCH
    link.more_follows = False
    if has_rings(stream) and (stream.written - stream.published >= RING_BATCH or link.asked_for >= RING_REPLIES):
        return True
    return stream.body_left or stream.outgoing.end >= batch


cdef i64 commit(LinkState *link, Request *request, bint has_gil) noexcept nogil:
    """Finish the claimed request, and return its number."""
    cdef bint is_due = enter_request(link, request)
    cdef i64 number = link.sent
    cdef void *thread = NULL
    if is_due:
        if has_gil and not has_rings(&link.stream):
            thread = release_gil(link.stream.body_left or link.stream.outgoing.end >= UNFINISHED_BATCH)
        send_batch(link)
        wake_target(link, False)
    unlock(link)
    take_gil_back(thread)
    keep_ticking()
    return number


cdef void send_now(LinkState *link) noexcept nogil:
    lock(link)
    send_batch(link)
    wake_target(link, False)
    unlock(link)


cdef inline void ask(LinkState *link, i64 number, bint has_gil) noexcept nogil:
    """Ask that the request of this number be acknowledged: on the batch, or else by a request, if there is room."""
    cdef Request *request
    if peek(&link.asked) >= number:
        return
    lock_for_request(link, has_gil)
    if ask_on_batch(link):
        unlock(link)
    elif (request := claim(link, sizeof(Request))) != NULL:
        request.kind, request.flags = REQUEST_NOTHING, ACKNOWLEDGE
        commit(link, request, False)


cdef inline bint is_reached(LinkState *link, i64 number, i64 room, bint has_gil) noexcept nogil:
    if acquire(&link.acknowledged) < number:
        return False
    if has_gil:
        collect_orphans()
    if not room:
        release_owners(link, has_gil)
        return True
    lock_for_request(link, has_gil)
    cdef Request *request = claim(link, room)
    if request:
        retract(&link.stream, <char *>request, room)
        unlock(link)
    return request != NULL


cdef inline bint is_overdue(LinkState *link, const Waiter *waiter) noexcept nogil:
    if waiter and waiter.turns < TURNS_BEFORE_WAKING:
        return False
    if not peek(&link.port.is_attended):
        return True
    if not peek(&link.silent_since):
        poke(&link.silent_since, now())
    return now() - peek(&link.silent_since) >= PATIENCE


cdef inline Turn take_turn(LinkState *link, bint has_gil, Waiter *waiter) noexcept nogil:
    if waiter:
        watch(waiter, &link.slot.bell if link.slot else NULL,
              link.stream.wire.fd if link.stream.wire else link.stream.fd, &link.waiters)
    lock(link)
    cdef void *thread = release_gil(has_gil and (link.stream.sink_left or link.stream.body_left))
    cdef Turn turn = move_along(link)
    take_gil_back(thread)
    if turn.moved:
        poke(&link.silent_since, 0)
    return turn


cdef inline Status go_on_waiting(LinkState *link, Turn turn, Waiter *waiter, bint is_urgent, bint again) noexcept nogil:
    """`again`: wake the target even if that has been done for these requests."""
    if link.port and (is_urgent or is_overdue(link, waiter)):
        lock(link)
        if again or link.must_wake:
            wake_target(link, True)
        unlock(link)
    if waiter:
        waiter.events = POLLIN if link.stream.wire or turn.is_flushed else POLLIN | POLLOUT
        if turn.moved:
            stay_awake(waiter)
    return LOST if turn.error else NO_CREDIT


cdef Status poll(LinkState *link, i64 number, i64 room, bint has_gil, Waiter *waiter, bint is_urgent) noexcept nogil:
    """One turn of a wait until request `number` is served, and one of `room` bytes could be claimed."""
    if not room and is_reached(link, number, 0, has_gil):
        return DONE
    ask(link, number, has_gil)
    cdef Turn turn = take_turn(link, has_gil, waiter)
    return DONE if is_reached(link, number, room, has_gil) else go_on_waiting(link, turn, waiter, is_urgent, True)


cdef Status poll_for_grant(LinkState *link, const Grant *grant, Waiter *waiter, bint is_urgent) noexcept nogil:
    """One turn of a wait, with the GIL, until the grant has an outcome."""
    cdef Turn turn = take_turn(link, True, waiter)
    if acquire(&grant.outcome):
        return DONE
    # The target may have stalled on the replies to earlier requests, which we have just read.
    return go_on_waiting(link, turn, waiter, is_urgent, peek(&link.acknowledged) < peek(&link.asked))


cdef void remove_grant(LinkState *link, const Grant *grant) noexcept nogil:
    cdef Grant **place = &link.grants
    lock(link)
    while place[0] != grant:
        place = &place[0].next
    place[0] = grant.next
    unlock(link)


cdef bint pop_rejection(LinkState *link, i64 key, Request *request) noexcept nogil:
    if link == NULL or not peek(&link.rejection_count):
        return False
    lock(link)
    cdef Request *found = rejection_of(link, key)
    if found:
        poke(&link.rejection_count, link.rejection_count - 1)
        request[0] = found[0]
        found[0] = link.rejections[link.rejection_count]
    unlock(link)
    return found != NULL
