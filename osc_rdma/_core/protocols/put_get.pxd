from osc_rdma._core.domain cimport Domain
from osc_rdma._core.target cimport Target
from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.endpoint cimport Endpoint
from osc_rdma._transports.transfer cimport Transfer

cdef enum:
    HOLD_GIL = 65536  # bytes; larger copies let other threads run

ctypedef int (*Step)(Domain domain, Target target, Transfer *transfer) except -1  # that begins a transfer


cdef int move(Domain domain, Target target, Transfer *transfer) except -1
cdef int issue(Domain domain, Target target, Endpoint endpoint, Transfer *transfer) except -1
cdef int finish_and_signal(Target target, i64 offset, i64 value, bint awaited) except -1
