from osc_rdma._datatypes.layout cimport Fragment, Operator, Span
from osc_rdma._system.atomics cimport i64

cdef extern from "osc_rdma/_datatypes/kernels.h" nogil:
    bint allows "osc_allows"(Operator operator)
    bint is_single "osc_is_single"(Operator operator, i64 address, i64 size)
    void operate_atomically "osc_operate_atomically"(
        Operator operator, char *target, const char *source, const char *compare, char *result)


cdef struct Operands:
    # The packed data of an accumulate. `result` may be null.
    const char *source
    const char *compare
    char *result


cdef i64 element_size(Operator operator) noexcept nogil
cdef void operate_block(Operator operator, char *target, Operands operands, i64 size) noexcept nogil
cdef void operate(Operator operator, const Fragment *fragment, i64 shift, Operands operands) noexcept nogil
cdef bint are_rows_of_pairs(Operator operator, const Span *target, const Span *source) noexcept nogil
cdef void operate_rows(Operator operator, const Span *target, i64 shift, const Span *source, i64 start,
                       i64 size) noexcept nogil


cdef inline i64 element_budget(Operator operator, i64 budget) noexcept nogil:
    """The most bytes, up to `budget`, for which a fragment ends with a whole element."""
    return budget - budget % element_size(operator)
