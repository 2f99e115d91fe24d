from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.transfer cimport Transfer


cdef int move(int pid, const Transfer *transfer) noexcept nogil
cdef int move_bytes(int pid, bint writing, char *local, i64 remote, i64 size) noexcept nogil
