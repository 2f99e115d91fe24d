from osc_rdma._core.domain cimport Domain
from osc_rdma._core.target cimport Target
from osc_rdma._transports.endpoint cimport Endpoint


cdef bint is_profiled() noexcept
cdef Endpoint counting(Domain domain, Target target, Endpoint inner)
