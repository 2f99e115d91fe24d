from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.transfer cimport Keeper


cdef struct Kept:
    # One reference to a buffer's owner; or none, if that is null.
    void *owner
    const Keeper *keeper


cdef Kept keep(void *owner, const Keeper *keeper) noexcept nogil
cdef void let_go(Kept kept, bint has_gil) noexcept nogil
cdef void collect_orphans() noexcept nogil
cdef Kept new_block(i64 size) noexcept nogil
cdef object as_object(void *owner, const Keeper *keeper)
