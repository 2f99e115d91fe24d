from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.ofi.library cimport Offer
from osc_rdma._transports.ofi.posting cimport Fabric


cdef class Port:
    cdef Fabric *fabric
    cdef readonly Offer offer
    cdef readonly bytes name
