from osc_rdma._core.route cimport CONTIGUOUS, MAPPED_BLOCK, Choice
from osc_rdma._core.target cimport EXCLUSIVE, Target
from osc_rdma._datatypes.layout cimport Fragment, Operator, copy, listed_fragment
from osc_rdma._datatypes.reduction cimport Operands
from osc_rdma._memory.accumulate_lock cimport operate_locked, stripes_of
from osc_rdma._system.atomics cimport i64, peek
from osc_rdma._transports.endpoint cimport count_bytes
from osc_rdma._transports.transfer cimport ACCUMULATE, MAPPED, PUT, Kind, Status, Transfer


cdef Status submit_mapped(Target *target, Transfer *transfer) noexcept nogil


cdef inline bint move_block(Target *target, Kind kind, Operator operator, char *address, i64 offset, i64 size,
                            Operands operands) noexcept nogil:
    """MAPPED_BLOCK, at the `address` of `offset`. False, with nothing done, if the accumulate lock is busy."""
    cdef Fragment block
    cdef unsigned stripes = 0
    if kind == PUT:
        copy(address, operands.source, size)
    elif kind != ACCUMULATE:
        copy(operands.result, address, size)
    else:
        block = listed_fragment(<i64>address, size, NULL, 0)
        # Under an exclusive lock only this process can be here, and the GIL keeps out the threads that need it.
        if peek(&target.origin.without_gil) or target.access != EXCLUSIVE:
            stripes = stripes_of(offset, offset + size)
        return operate_locked(target.control, stripes, target.origin.position, operator, &block, 0, operands)
    return True


cdef inline bint access_mapped(Target *target, Kind kind, Operator operator, char *address, i64 offset, i64 size,
                               Operands operands) noexcept nogil:
    """For a caller that has a `mapped_address`, and can so spare a `Transfer`. False if it needs one after all."""
    cdef const Choice *choice = target.route.choices[<int>kind][CONTIGUOUS][<int>MAPPED][0]
    if choice.protocol != MAPPED_BLOCK or size > choice.largest:
        return False
    if not move_block(target, kind, operator, address, offset, size, operands):
        return False
    count_bytes(&target.counts, size)
    return True
