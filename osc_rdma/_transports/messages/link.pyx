"""The origin's end of a link: one ordered stream of requests to another process. replies.pxd reads the answers.

Requests are batched. A batch leaves when it is large, when someone waits, or at the agent's next tick. The thread
that waits reads the replies itself, so a round trip involves no thread of this process but that one.
"""

cimport cython
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memset
from posix.unistd cimport write

from osc_rdma._memory.segments cimport forked_flag
from osc_rdma._system cimport spin_lock
from osc_rdma._system.atomics cimport acquire, exchange, fetch_add, load, peek, poke
from osc_rdma._system.linux cimport POLLIN, POLLOUT, sched_getcpu
from osc_rdma._system.wait cimport Waiter, begin, end, pause, pause_briefly, stay_awake
from osc_rdma._transports.messages.format cimport (
    ACKNOWLEDGE, FETCH, GOODBYE, REQUEST_ACCUMULATE, REQUEST_NOTHING, THREAD_MARKS, replies_of, requests_of,
)
from osc_rdma._transports.messages.port cimport wake
from osc_rdma._transports.messages.replies cimport read_replies, rejection_of
from osc_rdma._transports.messages.stream cimport (
    close_stream, describe, has_rings, is_flushed, open_rings, open_socket, open_wire, push, reserve_buffered,
    reserve_in_ring,
)

from osc_rdma._system.errors import lost

cdef extern from "Python.h" nogil:  # for callers that have the GIL
    void Py_XINCREF(PyObject *thing)
    void Py_DECREF(PyObject *thing)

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
    TURNS_BEFORE_WAKING = 24  # a target that is between two waits of its own will be back sooner than its agent

cdef LinkState *links = NULL
cdef i64 links_lock = 0
cdef i64 marked_threads = 0
cdef Ticker ticker = Ticker(0, 0, -1)


cdef Ticker *ticker_state() noexcept nogil:
    return &ticker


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
    link.must_wake |= moved and link.port != NULL
    return moved


cdef inline void wake_target(LinkState *link) noexcept nogil:
    if link.port == NULL:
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
    return not link.stream.error and (not is_flushed(&link.stream) or link.must_wake or link.acknowledged < link.asked)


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
                send_batch(link)
                if link.seen_by_agent == link.sent:
                    read_replies(link)
                wake_target(link)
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
        if link == NULL or forked_flag()[0]:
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
        if not open_socket(&link.state.stream, fd):
            raise MemoryError("no memory for a link")
        return publish(link)

    @staticmethod
    def over_rings(SlotClaim claim not None):
        cdef Link link = Link()
        cdef LinkState *state = link.state
        cdef i64 capacity = claim.port.capacity
        link.slot_claim = claim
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

    cdef Request *claim(self, i64 size, Progress progress, int rank) except NULL:
        """Wait for a credit and for room. The link is then locked until `commit`."""
        cdef LinkState *link = self.state
        cdef Waiter waiter
        cdef Request *request = try_claim(link, size, True)
        if request:
            return request
        start_waiting(link, &waiter)
        try:
            while request == NULL:
                step(self, &waiter, progress, rank, -1)
                request = try_claim(link, size, True)
        finally:
            stop_waiting(link, &waiter)
        return request

    cdef i64 commit(self, Request *request, i64 size) noexcept:
        """Finish the claimed request, and return its number."""
        cdef LinkState *link = self.state
        cdef bint is_due = enter_request(link, request)
        cdef i64 number = link.sent
        cdef bint is_large = size >= SOCKET_BATCH or link.stream.outgoing.end >= UNFINISHED_BATCH
        if not (is_due and is_large) or has_rings(&link.stream):
            leave_request(link, is_due)
            return number
        with nogil:
            leave_request(link, is_due)
        return number

    cdef int request_acknowledgement(self, i64 number, Progress progress, int rank) except -1:
        """See that the request of this number will be acknowledged."""
        if not try_ask(self.state, number, True):
            ask(self.state, self.claim(sizeof(Request), progress, rank))
        return 0

    cdef int wait_for(self, i64 number, Progress progress, int rank) except -1:
        """Wait until the target has served the request of this number."""
        cdef LinkState *link = self.state
        cdef Waiter waiter
        if acquire(&link.acknowledged) < number:
            self.request_acknowledgement(number, progress, rank)
            start_waiting(link, &waiter)
            try:
                while not step(self, &waiter, progress, rank, number):
                    pass
            finally:
                stop_waiting(link, &waiter)
        release_owners(link, True)
        return 0

    cdef bint has_served(self, i64 number, int rank) except -1:
        """One turn of `wait_for`, for a request whose acknowledgement has been asked for."""
        cdef LinkState *link = self.state
        cdef int error = take_turn(link).error if acquire(&link.acknowledged) < number else 0
        if acquire(&link.acknowledged) >= number:
            release_owners(link, True)
            return True
        if error:
            raise lost(rank, self.failure())
        if link.port:
            send_now(link)
        return False

    cdef bint take_followed(self, i64 first, i64 last, Request *request) noexcept:
        """Whether any of the followed requests with these numbers was refused."""
        cdef bint found = False
        while peek(&self.state.rejection_count) and first <= last:
            found |= self.take_rejection(OFFERS - last, request)
            last -= 1
        return found

    cdef bint has_rejection(self, i64 key) noexcept:
        """While a request is claimed."""
        return rejection_of(self.state, key) != NULL

    cdef bint take_rejection(self, i64 key, Request *request) noexcept:
        cdef LinkState *link = self.state
        if not peek(&link.rejection_count):
            return False
        lock(link)
        cdef Request *found = rejection_of(link, key)
        if found:
            poke(&link.rejection_count, link.rejection_count - 1)
            request[0] = found[0]
            found[0] = link.rejections[link.rejection_count]
        unlock(link)
        return found != NULL


cdef Link link_over_wire(Wire *wire):
    """The link closes the wire."""
    cdef Link link = Link()
    if not open_wire(&link.state.stream, wire):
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


cdef inline bint release_owners(LinkState *link, bint has_gil) noexcept nogil:
    """Let go of the buffers that are done with. False if one of them is left, since that takes the GIL."""
    cdef void *owner
    cdef Counting let_go
    while peek(&link.released) < acquire(&link.answered):
        owner = NULL
        lock(link)
        if link.released < link.answered:  # or another thread was quicker
            owner, let_go = link.expected[link.released % CREDITS].owner, link.expected[link.released % CREDITS].let_go
            if owner and not (let_go or has_gil):
                unlock(link)
                return False
            poke(&link.released, link.released + 1)
        unlock(link)  # first: dropping a reference may run code that comes back here
        if owner and let_go:
            let_go(owner)
        elif owner:
            Py_DECREF(<PyObject *>owner)
    return True


cdef Request *try_claim(LinkState *link, i64 size, bint has_gil) noexcept nogil:
    """Null if there is no credit or no room. Otherwise the link is locked until the request is committed."""
    cdef Stream *stream = &link.stream
    cdef char *record = NULL
    release_owners(link, has_gil)
    lock(link)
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


cdef Expected *expect(LinkState *link, PyObject *owner, const Keeper *keeper, i64 size) noexcept nogil:
    """Hold the buffer of `keeper`, or else `owner`, until the claimed request's reply of `size` bytes has come."""
    cdef Expected *expected = &link.expected[link.added % CREDITS]
    expected.number, expected.size, expected.streamed = link.sent + 1, size, False
    if keeper == NULL:
        expected.owner, expected.let_go = owner, NULL
        Py_XINCREF(owner)
    else:
        expected.owner, expected.let_go = keeper.buffer, keeper.let_go
        if keeper.buffer:
            keeper.hold(keeper.buffer)
    link.added += 1
    link.asked_for += size
    return expected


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
    if request.kind <= REQUEST_ACCUMULATE:
        if request.key != link.data_key:
            link.data_key, link.other_data = request.key, link.newest_data
        link.newest_data = number
    cdef i64 batch = UNFINISHED_BATCH if link.more_follows and not has_rings(stream) else SOCKET_BATCH
    link.more_follows = False
    if has_rings(stream) and (stream.written - stream.published >= RING_BATCH or link.asked_for >= RING_REPLIES):
        return True
    return stream.body_left or stream.outgoing.end >= batch


cdef inline void leave_request(LinkState *link, bint is_due) noexcept nogil:
    if is_due:
        send_batch(link)
        wake_target(link)
    unlock(link)
    keep_ticking()


cdef void commit_small(LinkState *link, Request *request) noexcept nogil:
    leave_request(link, enter_request(link, request))


cdef void send_now(LinkState *link) noexcept nogil:
    lock(link)
    send_batch(link)
    wake_target(link)
    unlock(link)


cdef inline void ask(LinkState *link, Request *request) noexcept nogil:
    request.kind, request.flags = REQUEST_NOTHING, ACKNOWLEDGE
    commit_small(link, request)


cdef bint try_ask(LinkState *link, i64 number, bint has_gil) noexcept nogil:
    """Ask that the request of this number be acknowledged: on the batch, if possible. False if there is no room."""
    if peek(&link.asked) < number:
        lock(link)
        if link.last:
            link.last.flags |= ACKNOWLEDGE
            poke(&link.asked, link.sent)
        unlock(link)
    if peek(&link.asked) >= number:
        return True
    cdef Request *request = try_claim(link, sizeof(Request), has_gil)
    if request:
        ask(link, request)
    return request != NULL


cdef inline void start_waiting(LinkState *link, Waiter *waiter) noexcept nogil:
    begin(waiter, &link.slot.bell if link.slot else NULL)
    waiter.fd = link.stream.wire.fd if link.stream.wire else link.stream.fd
    fetch_add(&link.waiters, 1)


cdef inline void stop_waiting(LinkState *link, Waiter *waiter) noexcept nogil:
    fetch_add(&link.waiters, -1)
    end(waiter)


cdef inline void wake_if_due(LinkState *link, const Waiter *waiter, bint oversubscribed) noexcept nogil:
    if link.port and (waiter.turns >= TURNS_BEFORE_WAKING or oversubscribed):
        lock(link)
        wake_target(link)
        unlock(link)


cdef inline Turn take_turn(LinkState *link) noexcept:
    lock(link)
    if not (link.stream.sink_left or link.stream.body_left):
        return move_along(link)
    with nogil:
        return move_along(link)


cdef int step(Link self, Waiter *waiter, Progress progress, int rank, i64 number) except -1:
    """One turn of a wait. Return whether request `number` is served; with no number, return after any progress."""
    cdef LinkState *link = self.state
    cdef Turn turn = take_turn(link)
    if 0 <= number <= acquire(&link.acknowledged):
        return True
    if turn.error:
        raise lost(rank, self.failure())
    wake_if_due(link, waiter, progress.oversubscribed)
    if turn.moved:
        stay_awake(waiter)
    if not turn.moved or number >= 0:
        waiter.events = POLLIN if link.stream.wire or turn.is_flushed else POLLIN | POLLOUT
        pause(waiter, progress, rank)
    return False


cdef bint try_wait_for(LinkState *link, i64 number, bint oversubscribed) noexcept nogil:
    """The first moments of `Link.wait_for`, without the GIL. False if the request is not yet served and done with."""
    cdef Waiter waiter
    if acquire(&link.acknowledged) < number and try_ask(link, number, False):
        start_waiting(link, &waiter)
        while True:
            lock(link)
            if move_along(link).error or acquire(&link.acknowledged) >= number:
                break
            wake_if_due(link, &waiter, oversubscribed)
            if not pause_briefly(&waiter, oversubscribed):
                break
        stop_waiting(link, &waiter)
    return acquire(&link.acknowledged) >= number and release_owners(link, False)
