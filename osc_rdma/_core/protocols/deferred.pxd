from osc_rdma._core.domain cimport Domain
from osc_rdma._core.protocols.put_get cimport Step
from osc_rdma._core.target cimport Target
from osc_rdma._transports.transfer cimport Transfer


cdef int defer_transfer(Domain domain, Target target, Transfer *transfer, Step step) except -1
cdef bint has_deferred(Target target) noexcept
