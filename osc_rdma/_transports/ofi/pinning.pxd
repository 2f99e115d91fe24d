from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.ofi.posting cimport Fabric, Registered


cdef class Pinned:
    cdef Fabric *fabric
    cdef Registered registered
    cdef i64 start, end
    cdef i64 holder  # whose end takes it out of its list: an allocation's address, or an exposure's key
    cdef object watcher  # a weak reference, which tells of the end of shareable memory


cdef Pinned pinned_for(Fabric *fabric, i64 address, i64 size, object owner, bint is_written)
