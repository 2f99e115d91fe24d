from osc_rdma._transports.ofi.posting cimport Fabric


cdef int serve_too(Fabric *fabric) except -1
