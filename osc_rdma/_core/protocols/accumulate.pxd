from osc_rdma._core.domain cimport FRAGMENTS, IN_PLACE, Domain
from osc_rdma._core.target cimport EXCLUSIVE, Target, count_mapped
from osc_rdma._datatypes.layout cimport Operator
from osc_rdma._datatypes.reduction cimport Operands, operate_inline
from osc_rdma._memory.accumulate_lock cimport lock_stripes, stripes_of, unlock_stripes
from osc_rdma._memory.control cimport Control
from osc_rdma._system.atomics cimport i64, peek
from osc_rdma._transports.transfer cimport Transfer

cdef enum:
    TURN = 65536  # bytes under one taking of the locks


cdef int accumulate(Domain domain, Target target, Transfer *transfer) except -1


cdef inline bint is_handed_down(Domain domain, Target target, const Transfer *transfer) except -1:
    """Whether an endpoint takes this accumulate whole, unless it can be done in place."""
    if domain.accumulates == FRAGMENTS or target.endpoint is None:
        return False
    return target.endpoint.applies or target.endpoint.accumulates(transfer.operator)


cdef inline unsigned stripes_needed(Domain domain, Target target, i64 low, i64 high) noexcept nogil:
    """Under an exclusive lock only this process can be here, and the GIL keeps out the threads that need it."""
    return 0 if not peek(&domain.without_gil) and target.access == EXCLUSIVE else stripes_of(low, high)


cdef inline bint try_in_place(Domain domain, Target target, Operator operator, char *address, i64 offset, i64 size,
                              Operands operands) noexcept nogil:
    """A contiguous accumulate whose `offset` is mapped at `address`. False, with nothing done, if it needs more."""
    cdef Control *control = <Control *>target.control.mapped
    if domain.accumulates != IN_PLACE or control == NULL or size > TURN:
        return False
    cdef unsigned stripes = stripes_needed(domain, target, offset, offset + size)
    cdef unsigned busy = lock_stripes(control, stripes)
    if not busy:
        count_mapped(target, size)
        operate_inline(operator, address, operands, size)
    unlock_stripes(control, stripes & ~busy)
    return not busy
