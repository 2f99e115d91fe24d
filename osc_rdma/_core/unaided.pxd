from osc_rdma._core.domain cimport Domain
from osc_rdma._core.target cimport Target
from osc_rdma._transports.transfer cimport Transfer


cdef bint goes_unaided(Domain domain, Target target, const Transfer *transfer) noexcept
cdef bint copy_unaided(Domain domain, Target target, Transfer *transfer) except -1
