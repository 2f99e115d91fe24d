from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.ofi.posting cimport Fabric, Registered


cdef class Pinned:
    cdef Fabric *fabric
    cdef Registered registered
    cdef i64 start, end
    cdef i64 block  # the allocation whose end takes it out of the cache


cdef Pinned pinned_for(Fabric *fabric, i64 address, i64 size, object owner, bint is_written)
