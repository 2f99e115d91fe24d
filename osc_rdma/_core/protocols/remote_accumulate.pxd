from osc_rdma._core.domain cimport Domain
from osc_rdma._core.target cimport Target
from osc_rdma._transports.transfer cimport Transfer


cdef int accumulate_in_fragments(Domain domain, Target target, const Transfer *transfer) except -1
