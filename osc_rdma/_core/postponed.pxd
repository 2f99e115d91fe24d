from osc_rdma._core.domain cimport Domain
from osc_rdma._core.target cimport Target
from osc_rdma._transports.transfer cimport Transfer

ctypedef int (*Step)(Domain domain, Target target, Transfer *transfer) except -1


cdef int postpone(Domain domain, Target target, Transfer *transfer, Step step) except -1
cdef bint has_postponed(Target target) noexcept
