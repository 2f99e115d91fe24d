from osc_rdma._memory.region_table cimport Region
from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.messages.stream cimport Wire


cdef void lend(Wire *wire, i64 exposure, Region *region) noexcept nogil
