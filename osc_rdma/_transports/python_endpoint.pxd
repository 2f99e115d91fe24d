from osc_rdma._datatypes.layout cimport Cursor
from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.endpoint cimport Endpoint
from osc_rdma._transports.transfer cimport Transfer


cdef class PythonEndpoint(Endpoint):
    cdef list held  # what the transfers since the last flush use
    cdef i64 weight

    cdef object in_fragments(self, const Transfer *transfer, bint tracked)
    cdef object packed(self, Cursor *cursor, i64 size, bint is_source)
