"""Handlers: compiled functions that run on a batch of records, beside the target's memory.

The target's server runs one for an `APPLY` request, and an origin that maps the memory runs the same itself. So a
handler trusts no key, takes its own locks, and never waits. Unless it returns DONE, it has changed nothing.
"""

from osc_rdma._datatypes.layout cimport bounds
from osc_rdma._memory.accumulate_lock cimport SERVER, operate_locked, stripes_of
from osc_rdma._transports.transfer cimport DONE, LOCK_BUSY, OUT_OF_RANGE

ctypedef Status (*Handler)(char *memory, i64 size, Control *control, const Records *records) noexcept nogil

cdef Handler[HANDLERS] handlers
handlers[SCATTERED_ACCUMULATE] = accumulate_scattered


cdef Status apply(int handler, char *memory, i64 size, Control *control, const Records *records) noexcept nogil:
    return handlers[handler](memory, size, control, records)


cdef Status accumulate_scattered(char *memory, i64 size, Control *control, const Records *records) noexcept nogil:
    cdef i64 low, high
    if not bounds(records.keys, &low, &high) or low < 0 or high > size:
        return OUT_OF_RANGE
    cdef unsigned stripes = stripes_of(low, high)
    if operate_locked(control, stripes, SERVER, records.operator, records.keys, <i64>memory, records.operands):
        return DONE
    return LOCK_BUSY
