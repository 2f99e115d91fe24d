from osc_rdma._core.domain cimport Domain
from osc_rdma._core.protocols.put_get cimport Step
from osc_rdma._core.target cimport Target
from osc_rdma._datatypes.layout cimport Span
from osc_rdma._transports.transfer cimport Transfer


cdef object bring_to_host(Span *span, bint copy)
cdef int with_host_operands(Domain domain, Target target, Transfer *transfer, Step step) except -1
