from osc_rdma._datatypes.layout cimport Span
from osc_rdma._diagnosis.races.accesses cimport Access
from osc_rdma._diagnosis.sites cimport Site
from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.endpoint cimport Completion
from osc_rdma._transports.transfer cimport Transfer


cdef class Operation:
    cdef Transfer transfer      # its source is the copy, once one has been made
    cdef object source_owner, result_owner, target_owner
    cdef Completion completion  # the caller's, or None
    cdef Access access          # the model of its accesses, with the bounds of all
    cdef i64 listed             # where those begin among the accesses of its flush
    cdef i64 size               # about the memory that it takes
    cdef bint has_result, is_careful, is_intended, is_done
    cdef bint is_moved          # its bytes have been, though the program has yet to complete it

    cdef Span origin            # the program's buffer, while that must not change; otherwise of no bytes
    cdef bytes source, compare
    cdef bint is_poisoned
    cdef bytes before           # the target's bytes when it began, or None

    cdef int take(self, const Transfer *transfer) except -1
    cdef int guard_buffers(self) except -1
    cdef int release_origin(self, races, int rank) except -1
    cdef int release_buffers(self, races, int rank) except -1
    cdef int report(self, races, int rank, str fault, str verb, Site site) except -1


cdef bytes bytes_at(const Span *span, i64 shift)
cdef void expect_stray_poison() noexcept
cdef bint is_passed_poison(const Span *span) noexcept
cdef bint ends_in_poison(const Span *span) noexcept
