"""The target's side of `fifo`: map the slots that origins claim in this process's port, and serve their rings.

Serving needs the server lock. The port lasts as long as the process.
"""

from cpython.ref cimport Py_INCREF
from libc.stdlib cimport free
from libc.string cimport memcpy, memset

from osc_rdma._memory.files cimport Mapping, map_file
from osc_rdma._system.atomics cimport acquire, compare_swap, fence, load, peek, poke, release, ring
from osc_rdma._system.linux cimport FALLOC_FL_KEEP_SIZE, FALLOC_FL_PUNCH_HOLE, fallocate
from osc_rdma._transports.messages.format cimport Slot, replies_of, requests_of
from osc_rdma._transports.messages.port cimport (
    FREE, MAX_LINKS, OFFERED, OPEN, REFUSED, RELEASED, slot_offset, slot_room,
)
from osc_rdma._transports.messages.server cimport RUNNING, Session, serve
from osc_rdma._transports.messages.stream cimport is_unread, open_rings

from osc_rdma._memory import files

cdef enum:  # bytes
    LARGEST_RING = 524288
    SMALLEST_RING = 32768
    ALL_RINGS = 8388608  # in one direction

file = -1
cdef Port *port = NULL
cdef Session[MAX_LINKS] sessions  # by slot; one that has been mapped stays so, for the next origin
cdef i64 opened = 0               # slots, up to the last that has ever been mapped
cdef i64 changes_seen = 0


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
    release(<i64 *>&session.slot, <i64>slot)  # pairs with the acquire in `has_ring_requests`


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
            fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, slot_offset(port, index), slot_room(port))
            if session.slot:
                start_session(session, session.slot)
            release(&port.states[index], FREE)


cdef bint serve_rings() noexcept nogil:
    cdef i64 index, worst = RUNNING
    cdef Session *session
    cdef bint worked = False
    if peek(&port.changes) != changes_seen:
        attend_to_slots()
    for index in range(opened):
        session = &sessions[index]
        if session.slot == NULL or (session.stall == RUNNING and not is_unread(&session.stream)):
            continue
        if serve(session):
            worked = True
            poke(&origin_cpu, peek(&session.slot.origin_cpu))
            fence()
            ring(&session.slot.bell)
        worst = max(worst, session.stall)
    poke(&stall, worst)
    return worked


cdef bint has_ring_requests() noexcept nogil:
    """This needs no lock, and may err towards yes."""
    cdef i64 index
    for index in range(acquire(&opened)):
        if acquire(<i64 *>&sessions[index].slot) and is_unread(&sessions[index].stream):
            if peek(&sessions[index].stall) == RUNNING and not peek(&sessions[index].stream.error):
                return True
    return peek(&port.changes) != peek(&changes_seen)
