from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from osc_rdma._datatypes.layout cimport OP_SUM, Fragment, Operator, Span, TYPE_i8, TYPE_u8
from osc_rdma._system.atomics cimport i64

cdef extern from "osc_rdma/_datatypes/kernels.h" nogil:
    bint allows "osc_allows"(Operator operator)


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


cdef inline void operate_inline(Operator operator, char *target, Operands operands, i64 size) noexcept nogil:
    """`operate_block`. The call would take longer than an addition to a counter does."""
    cdef uint64_t old, addend
    if size != 8 or operator.op != OP_SUM or (operator.type != TYPE_i8 and operator.type != TYPE_u8):
        operate_block(operator, target, Operands(operands.source, operands.compare, operands.result), size)
        return
    memcpy(&old, target, 8)
    memcpy(&addend, operands.source, 8)
    addend += old
    memcpy(target, &addend, 8)
    if operands.result:
        memcpy(operands.result, &old, 8)


cdef inline i64 element_budget(Operator operator, i64 budget) noexcept nogil:
    """The most bytes, up to `budget`, for which a fragment ends with a whole element."""
    return budget - budget % element_size(operator)
