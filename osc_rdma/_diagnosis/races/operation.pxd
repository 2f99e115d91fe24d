from osc_rdma._datatypes.layout cimport Span
from osc_rdma._diagnosis.races.accesses cimport Access
from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.endpoint cimport Completion
from osc_rdma._transports.transfer cimport Transfer


cdef class Operation:
    cdef Transfer transfer      # its source is the copy, once one has been made
    cdef object source_owner, result_owner, target_owner
    cdef Completion completion  # the caller's, or None
    cdef Access access          # the model of its accesses, with the bounds of all
    cdef i64 listed             # where those begin among the accesses of its flush
    cdef bint is_careful, is_intended, is_done

    cdef Span origin            # the program's buffer, while that must not change; otherwise of no bytes
    cdef bytes source, compare
    cdef bint is_poisoned
    cdef bytes before           # the target's bytes when it began, or None

    cdef int take(self, const Transfer *transfer, bint guards_buffers) except -1
    cdef i64 size(self) noexcept


cdef bytes bytes_at(const Span *span, i64 shift)
cdef bint differs(const Span *span, i64 shift, bytes expected) except -1
cdef bint is_all_poison(const Span *span) except -1
cdef bint is_surely_poison(const Span *span) noexcept
cdef bint ends_in_poison(const Span *span) noexcept
