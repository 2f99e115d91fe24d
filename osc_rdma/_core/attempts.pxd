from osc_rdma._core.domain cimport IN_PLACE, Domain
from osc_rdma._core.protocols.accumulate cimport try_in_place
from osc_rdma._core.target cimport Target, count_mapped, is_pending, order_mapped
from osc_rdma._datatypes.layout cimport Operator, copy
from osc_rdma._datatypes.reduction cimport Operands
from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.transfer cimport ACCUMULATE, PUT, Keeper, Kind, Transfer


cdef bint try_perform(Domain domain, Target target, Transfer *transfer, const Keeper *keeper) noexcept nogil
cdef bint try_notified(Domain domain, Target target, Transfer *transfer, const Keeper *keeper, i64 index) noexcept nogil
cdef bint try_complete(Target target, bint local) noexcept nogil
cdef bint try_flush_all(Domain domain, bint local) noexcept nogil


cdef inline bint try_mapped(Domain domain, Target target, Kind kind, Operator operator, i64 shift, i64 offset, i64 size,
                            Operands operands) noexcept nogil:
    """A contiguous transfer on memory that is mapped at `shift`. False, with nothing done, if it would have to wait."""
    if kind == ACCUMULATE:
        return domain.accumulates == IN_PLACE and try_in_place(domain, target, operator, shift, offset, size, operands)
    count_mapped(target, size)
    if kind == PUT:
        copy(<char *>(shift + offset), operands.source, size)
    else:
        copy(operands.result, <char *>(shift + offset), size)
    return True


cdef inline bint try_flush(Target target, bint local) noexcept nogil:
    if is_pending(target) and not try_complete(target, local):
        return False
    order_mapped(local)
    return True
