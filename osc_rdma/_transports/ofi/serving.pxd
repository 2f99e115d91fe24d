from osc_rdma._transports.ofi.operations cimport Fabric


cdef int serve_too(Fabric *fabric) except -1
