from osc_rdma._core.domain cimport Domain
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


cdef inline bint try_mapped(Domain domain, Target target, Kind kind, Operator operator, char *address, i64 offset,
                            i64 size, Operands operands) noexcept nogil:
    """A contiguous transfer whose `offset` is mapped at `address`. False, with nothing done, if it would wait."""
    if kind == ACCUMULATE:
        return try_in_place(domain, target, operator, address, offset, size, operands)
    count_mapped(target, size)
    if kind == PUT:
        copy(address, operands.source, size)
    else:
        copy(operands.result, address, size)
    return True


cdef inline bint try_flush(Target target, bint local) noexcept nogil:
    if is_pending(target) and not try_complete(target, local):
        return False
    order_mapped(local)
    return True
