from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.messages.format cimport Request, Slot
from osc_rdma._transports.messages.stream cimport Stream

cdef i64 waiting  # proxies. Others may read this without the server lock

cdef void contend(Stream *stream, Slot *slot, const Request *request, i64 number) noexcept nogil
cdef void cancel(Stream *stream, const Request *request) noexcept nogil
cdef void forget_proxies(Stream *stream) noexcept nogil
cdef bint grant_locks() noexcept nogil
