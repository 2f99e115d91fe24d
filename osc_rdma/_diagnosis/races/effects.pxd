from osc_rdma._core.target cimport Peer
from osc_rdma._datatypes.layout cimport Span
from osc_rdma._diagnosis.races.accesses cimport Accesses
from osc_rdma._diagnosis.races.ledger cimport Ledger
from osc_rdma._diagnosis.races.operation cimport Operation
from osc_rdma._diagnosis.races.order cimport Board
from osc_rdma._system.atomics cimport i64

cdef enum:
    LONGEST_FLAG = 16  # bytes of a write that its target may be polling for


cdef class Effects:
    cdef Board board
    cdef Peer peer
    cdef Ledger ledger
    cdef bint is_mapped
    cdef bint is_busy      # it is moving bytes, and the flushes that come are its own
    cdef Accesses accesses
    cdef i64[3] last_poll  # its site, its first byte, and the events before it

    cdef int prepare(self, Operation operation) except -1
    cdef int run(self, list due) except -1
    cdef bytes read_target(self, const Span *span)
