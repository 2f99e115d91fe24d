"""What this process exposes to messages at this moment, by key. A key is never used twice.

One lock covers this table and all serving: whoever holds it, the agent or a waiting thread, is the one server.
"""

import functools

from libc.stdlib cimport realloc

from osc_rdma._system cimport spin_lock
from osc_rdma._system.atomics cimport fetch_add, peek, poke

from osc_rdma._transports import interface

cdef enum:
    PLACE_BITS = 24

cdef dict ROLES = {
    interface.Role.CONTROL: WORDS, interface.Role.COUNTERS: WORDS,
    interface.Role.DATA: MEMORY, interface.Role.REGIONS: REGIONS,
}
cdef object Registration = interface.Registration, new_tuple = tuple.__new__, partial = functools.partial

cdef Exposure *exposures = NULL
cdef i64 capacity = 0, used = 0, serial = 0, live = 0
cdef list free_places = []
cdef i64 lock = 0
cdef i64 wanted = 0  # threads in `lock_out_servers`, to whom servers give way


cdef bint has_exposures() noexcept nogil:
    return peek(&live) > 0


cdef bint has_server() noexcept nogil:
    return peek(&wanted) or peek(&lock)


cdef bint try_serving() noexcept nogil:
    return not has_server() and spin_lock.try_lock(&lock)


cdef void stop_serving() noexcept nogil:
    spin_lock.unlock(&lock)


cdef void lock_out_servers() noexcept nogil:
    """Take the lock ahead of the servers. Their passes are short, and never need the GIL."""
    fetch_add(&wanted, 1)
    spin_lock.lock(&lock)
    fetch_add(&wanted, -1)


cdef const Exposure *exposure_of(i64 key) noexcept nogil:
    cdef i64 place = key & ((1 << PLACE_BITS) - 1)
    return &exposures[place] if key and place < used and exposures[place].key == key else NULL


def register(memory):
    """As `Transport.register`. Words that are not the control block itself have a `control` of 0."""
    global exposures, capacity, used, serial
    cdef i64 address, size, control
    kind, address, size, control = memory
    cdef Role role = ROLES[kind]
    cdef i64 place = free_places.pop() if free_places else used
    cdef Exposure *grown
    lock_out_servers()
    if place == capacity and capacity < 1 << (PLACE_BITS - 1):
        grown = <Exposure *>realloc(exposures, (2 * capacity + 64) * sizeof(Exposure))
        if grown:
            exposures, capacity = grown, 2 * capacity + 64
    if place < capacity:
        serial += 1
        poke(&live, live + 1)
        used = max(used, place + 1)
        exposures[place] = Exposure(serial << PLACE_BITS | place, role, address, size, <Control *>control, NULL)
    stop_serving()
    if place == capacity:
        raise MemoryError("no room to expose more windows")
    key = exposures[place].key
    return new_tuple(Registration, (key, partial(withdraw, key), 0))  # its own constructor is bytecode


def redirect_host_lock(i64 key, i64 host_lock_block):
    """Serve the host lock of the block mapped at `host_lock_block`, in place of that of the block exposed as `key`."""
    cdef Exposure *exposure = <Exposure *>exposure_of(key)
    if exposure == NULL or exposure.role != WORDS or exposure.control == NULL:
        raise ValueError(f"{key} is not the key of a control block")
    lock_out_servers()
    exposure.host_lock_block = <Control *>host_lock_block
    stop_serving()


def withdraw(i64 key):
    """From now on no message touches the memory. A transfer that is under way loses its connection."""
    cdef Exposure *exposure = <Exposure *>exposure_of(key)
    if exposure:
        lock_out_servers()
        exposure.key = 0
        poke(&live, live - 1)
        stop_serving()
        free_places.append(exposure - exposures)
