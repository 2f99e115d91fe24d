from osc_rdma._core.domain cimport FRAGMENTS, Domain
from osc_rdma._core.target cimport Target
from osc_rdma._transports.endpoint cimport Transfer


cdef int accumulate(Domain domain, Target target, Transfer *transfer) except -1


cdef inline bint is_handed_down(Domain domain, Target target, const Transfer *transfer) except -1:
    """Whether an endpoint takes this accumulate whole, unless it can be done in place."""
    if domain.accumulates == FRAGMENTS or target.endpoint is None:
        return False
    return target.endpoint.applies or target.endpoint.accumulates(transfer.operator)
