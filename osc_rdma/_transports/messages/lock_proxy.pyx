"""Contend for this rank's lock in the place of origins, and tell each when it holds it. All under the server lock.

A proxy stands in the same queue as the ranks that map the lock word. The origin's later requests don't wait for it: the
grant is a reply out of turn. So a lock costs one request and one reply, however long the queue is.
"""

from libc.errno cimport ENOMEM
from libc.stdlib cimport free, malloc
from libc.string cimport memset

from osc_rdma._memory.control cimport Control
from osc_rdma._memory.lock_protocol cimport (
    EXCLUSIVELY, HURRIED, WITH_HOST_LOCK, Contender, QueueEntry, advance, attempt, host_writer, leave_queue,
    map_entry, reader, writer,
)
from osc_rdma._system.atomics cimport fence, poke, ring
from osc_rdma._transports.messages.exposures cimport WORDS, Exposure, exposure_of
from osc_rdma._transports.messages.format cimport GRANTED, WITHDRAWN, Reply
from osc_rdma._transports.messages.stream cimport is_flushed, push, reserve


cdef struct Proxy:
    Contender contender
    QueueEntry[2] entries
    Stream *stream
    Slot *slot   # null for a socket
    i64 key
    Reply reply  # its size is 0 until there is something to tell
    bint is_told  # the reply is in the stream, though it may not have left
    Proxy *next


cdef Proxy *proxies = NULL  # oldest first
cdef Proxy **last_place = &proxies


cdef inline const Exposure *control_block(i64 key) noexcept nogil:
    cdef const Exposure *exposure = exposure_of(key)
    return exposure if exposure and exposure.role == WORDS and exposure.control else NULL


cdef bint prepare(Proxy *proxy, const Request *request) noexcept nogil:
    """False if the window has been freed."""
    cdef const Exposure *exposure = control_block(request.key)
    memset(proxy, 0, sizeof(Proxy))
    if exposure == NULL:
        return False
    cdef Control *own = exposure.control
    cdef Control *host = exposure.host_lock_block if exposure.host_lock_block else own
    cdef QueueEntry *entries = proxy.entries
    entries[0].role = &writer if request.index & EXCLUSIVELY else &reader
    entries[0].met = own.met_at_lock
    map_entry(&entries[0], own, False)
    entries[1].role, entries[1].met = &host_writer, own.met_at_host_lock
    map_entry(&entries[1], host, True)
    proxy.contender = Contender(entries, 2 if request.index & WITH_HOST_LOCK else 1, request.index & HURRIED != 0, 0, 0)
    proxy.key = request.key
    return True


cdef void give_up(Proxy *proxy) noexcept nogil:
    cdef int index
    for index in range(proxy.contender.count if control_block(proxy.key) else 0):
        leave_queue(&proxy.entries[index], 0)


cdef void tell(Proxy *proxy) noexcept nogil:
    cdef Reply *record = NULL if proxy.stream.body_left else <Reply *>reserve(proxy.stream, sizeof(Reply))
    if record:
        record[0], proxy.is_told = proxy.reply, True


cdef void remove(Proxy **place) noexcept nogil:
    global last_place
    cdef Proxy *proxy = place[0]
    place[0] = proxy.next
    if proxy.next == NULL:
        last_place = place
    poke(&waiting, waiting - 1)
    free(proxy)


cdef void contend(Stream *stream, Slot *slot, const Request *request, i64 number) noexcept nogil:
    """An answer that can be given at once leaves with the caller's other replies."""
    global last_place
    cdef Proxy *proxy = <Proxy *>malloc(sizeof(Proxy))
    if proxy == NULL:
        poke(&stream.error, ENOMEM)
        return
    if not prepare(proxy, request):
        proxy.reply.size = WITHDRAWN
    elif attempt(&proxy.contender) or advance(&proxy.contender):
        proxy.reply.size = GRANTED
    proxy.stream, proxy.slot, proxy.reply.number = stream, slot, number
    if proxy.reply.size:
        tell(proxy)
    if proxy.is_told:
        free(proxy)
        return
    last_place[0], last_place = proxy, &proxy.next
    poke(&waiting, waiting + 1)


cdef void cancel(Stream *stream, const Request *request) noexcept nogil:
    """The origin has stopped waiting, and ignores the grant if that is on its way. So the lock is released for it."""
    cdef Proxy **place = &proxies
    cdef Proxy granted
    cdef int index
    while place[0] and not (place[0].stream == stream and place[0].reply.number == request.offset):
        place = &place[0].next
    if place[0]:
        give_up(place[0])
        place[0].reply.size = WITHDRAWN
        if not place[0].is_told:
            remove(place)
    elif prepare(&granted, request):
        for index in range(granted.contender.count):
            granted.entries[index].held = granted.entries[index].role.hold
        give_up(&granted)


cdef void forget_proxies(Stream *stream) noexcept nogil:
    """Of a link that has ended."""
    cdef Proxy **place = &proxies
    while place[0]:
        if place[0].stream != stream:
            place = &place[0].next
            continue
        if not place[0].is_told:
            give_up(place[0])
        remove(place)


cdef bint move_along(Proxy *proxy) noexcept nogil:
    """Return whether its reply has left. A body is the server's to send, since its memory may have been withdrawn."""
    if not proxy.reply.size:
        if control_block(proxy.key) == NULL:
            proxy.reply.size = WITHDRAWN
        elif advance(&proxy.contender):
            proxy.reply.size = GRANTED
        else:
            return False
    if not proxy.is_told:
        tell(proxy)
    if not proxy.is_told or proxy.stream.body_left:
        return False
    if push(proxy.stream) and proxy.slot:
        fence()
        ring(&proxy.slot.bell)
    return is_flushed(proxy.stream)


cdef bint grant_locks() noexcept nogil:
    """Say whether any was granted. This must be called again while proxies are `waiting`, with or without requests."""
    cdef Proxy **place = &proxies
    cdef bint worked = False
    while place[0]:
        if move_along(place[0]):
            remove(place)
            worked = True
        else:
            place = &place[0].next
    return worked
