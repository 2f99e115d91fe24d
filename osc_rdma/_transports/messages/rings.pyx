"""The target's side of `fifo`: map the slots that origins claim in this process's port, and serve their rings.

A server polls only the few rings that it *watches*, and the port's doorbells, which the origins of all others ring. So
a look costs the same however many there are. Serving needs the server lock. The port lasts as long as the process.
"""

from cpython.ref cimport Py_INCREF
from libc.stdlib cimport free
from libc.string cimport memcpy, memset

from osc_rdma._memory.files cimport Mapping, map_file
from osc_rdma._system.atomics cimport (
    acquire, compare_swap, exchange, fence, load, peek, poke, release, ring, trailing_zeros,
)
from osc_rdma._system.linux cimport FALLOC_FL_KEEP_SIZE, FALLOC_FL_PUNCH_HOLE, fallocate
from osc_rdma._transports.messages.format cimport Slot, replies_of, requests_of
from osc_rdma._transports.messages.port cimport (
    DOORBELLS, FREE, MAX_LINKS, OFFERED, OPEN, REFUSED, RELEASED, ring_doorbell, slot_offset, slot_room,
)
from osc_rdma._transports.messages.server cimport FOR_ROOM, RUNNING, Session, end_session, serve
from osc_rdma._transports.messages.stream cimport is_unread, open_rings

from osc_rdma._memory import files

cdef enum:  # bytes
    LARGEST_RING = 524288
    SMALLEST_RING = 32768
    ALL_RINGS = 8388608  # in one direction

cdef enum:
    WATCHED = 4
    WATCH_EVERY = 16  # rings of a doorbell

file = -1
cdef Port *port = NULL
cdef Session[MAX_LINKS] sessions  # by slot; one that has been mapped stays so, for the next origin
cdef i64 opened = 0               # slots, up to the last that has ever been mapped
cdef i64 changes_seen = 0
cdef i64[WATCHED] watched         # slots, each plus one; or 0
cdef i64 promotions = 0
cdef i64[DOORBELLS] stalled       # a bit for each slot that must be served again
cdef unsigned char[MAX_LINKS] rung


cdef Port *open_port(int host_ranks) except NULL:
    """After a failure, the next call goes on from there.

    The rings shrink as the host's ranks grow, so a rank that all of them reach has about 16 MiB of rings.
    """
    global file, port
    cdef Mapping memory
    if file < 0:
        file = files.create()[0]
    if port == NULL:
        files.resize(file, sizeof(Port))
        memory = Mapping(file, sizeof(Port))
        Py_INCREF(memory)  # the agent outlives the interpreter
        port = <Port *>memory.address
    port.capacity = LARGEST_RING
    while port.capacity > SMALLEST_RING and port.capacity * host_ranks > ALL_RINGS:
        port.capacity //= 2
    return port


cdef void start_session(Session *session, Slot *slot) noexcept nogil:
    """`has_ring_requests` may be reading the session. So only the words that change are written, each atomically."""
    cdef Session fresh
    cdef i64 index, word
    cdef i64 *words = <i64 *>session
    memset(&fresh, 0, sizeof(fresh))
    open_rings(&fresh.stream, replies_of(slot, port.capacity), requests_of(slot), port.capacity)
    fresh.slot = session.slot
    free(session.stream.remembered)
    for index in range(<i64>(sizeof(Session) // sizeof(i64))):
        memcpy(&word, <i64 *>&fresh + index, sizeof(word))
        if word != peek(&words[index]):
            poke(&words[index], word)
    poke(<i64 *>&session.slot, <i64>slot)


cdef void attend_to_slots() noexcept nogil:
    """Map the slots that origins have offered, and empty those that they have released."""
    global changes_seen
    cdef Session *session
    cdef Slot *slot
    cdef i64 index, slot_state
    poke(&changes_seen, acquire(&port.changes))
    for index in range(MAX_LINKS):
        session = &sessions[index]
        slot_state = load(&port.states[index])
        if slot_state == OFFERED:
            slot = session.slot
            if slot == NULL:
                slot = <Slot *>map_file(file, slot_offset(port, index), slot_room(port), 1)
            if slot:
                start_session(session, slot)
                release(&opened, max(opened, index + 1))
            compare_swap(&port.states[index], OFFERED, OPEN if slot else REFUSED)  # or it has been released since
        elif slot_state == RELEASED:
            while session.slot and serve(session):
                pass
            end_session(session)
            fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, slot_offset(port, index), slot_room(port))
            if session.slot:
                start_session(session, session.slot)
            release(&port.states[index], FREE)


cdef i64 watch(int index) noexcept nogil:
    """In place of the ring that has been watched longest, which needs a last look. Return that, or -1."""
    global promotions
    cdef i64 *place = &watched[promotions % WATCHED]
    cdef i64 old = place[0] - 1
    promotions += 1
    release(place, index + 1)
    if old >= 0:
        poke(&sessions[old].slot.is_watched, False)
    fence()  # pairs with the one in `link.send_batch`; and an origin that sees the next flag finds `place` set too
    poke(&sessions[index].slot.is_watched, True)
    return old


cdef bint serve_ring(int index, i64 *worst) noexcept nogil:
    cdef Session *session = &sessions[index]
    cdef bint worked = serve(session)
    if worked:
        poke(&origin_cpu, peek(&session.slot.origin_cpu))
        fence()
        ring(&session.slot.bell)
    if session.stall != RUNNING:
        stalled[index // 64] |= <i64>1 << index % 64
        worst[0] = max(worst[0], session.stall)
    elif not session.stream.readable:  # its turn has ended first
        ring_doorbell(port, index)
        worst[0] = max(worst[0], <i64>FOR_ROOM)
    return worked


cdef bint serve_rings() noexcept nogil:
    cdef i64 word, bits, old, worst = RUNNING
    cdef int index
    cdef bint worked = False
    if peek(&port.changes) != changes_seen:
        attend_to_slots()
    for word in range((opened + 63) // 64):
        bits, stalled[word] = stalled[word], 0
        if peek(&port.doorbells[word]):
            bits |= exchange(&port.doorbells[word], 0)
        while bits:
            index, bits = 64 * word + trailing_zeros(bits), bits & (bits - 1)
            if sessions[index].slot:
                if rung[index] % WATCH_EVERY == 0 and not peek(&sessions[index].slot.is_watched):
                    if has_requests(old := watch(index)):
                        worked |= serve_ring(old, &worst)
                rung[index] += 1
                worked |= serve_ring(index, &worst)
    for index in range(WATCHED):
        if has_requests(watched[index] - 1):
            worked |= serve_ring(watched[index] - 1, &worst)
    poke(&stall, worst)
    return worked


cdef inline bint has_requests(i64 index) noexcept nogil:
    if index < 0 or not is_unread(&sessions[index].stream):
        return False
    return peek(&sessions[index].stall) == RUNNING and not peek(&sessions[index].stream.error)


cdef bint has_ring_requests() noexcept nogil:
    """This needs no lock, and may err towards yes."""
    cdef i64 index
    for index in range(WATCHED):
        if has_requests(acquire(&watched[index]) - 1):  # pairs with the release in `watch`
            return True
    for index in range((acquire(&opened) + 63) // 64):
        if peek(&port.doorbells[index]):
            return True
    return peek(&port.changes) != peek(&changes_seen)
