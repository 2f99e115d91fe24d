from osc_rdma._core.domain cimport Domain
from osc_rdma._core.target cimport Target
from osc_rdma._transports.transfer cimport Transfer

cdef enum Way:
    UNAIDED
    BY_ENDPOINT
    UNDECIDED  # `goes_unaided` must decide


cdef bint goes_unaided(Domain domain, Target target, const Transfer *transfer) noexcept
cdef bint copy_unaided(Domain domain, Target target, Transfer *transfer) except -1
cdef Way choose_way(Domain domain, Target target, const Transfer *transfer, bint has_gil) noexcept nogil
cdef bint try_unaided(Target target, const Transfer *transfer) noexcept nogil
