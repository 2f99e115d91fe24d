from osc_rdma._transports.ofi.abi cimport fi_info, fid_domain, fid_fabric


cdef class Offer:
    cdef fi_info *info
    cdef fid_domain *domain  # during `with_domain`
    cdef readonly str provider, fabric, device
    cdef bint delivers

    cdef int open_domain(self, fid_fabric **fabric, fid_domain **domain) except -1


cdef int check(long result, str call) except -1
