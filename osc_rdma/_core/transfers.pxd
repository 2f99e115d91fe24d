from osc_rdma._core.attempts cimport try_perform
from osc_rdma._core.domain cimport Domain
from osc_rdma._core.protocols.accumulate cimport accumulate
from osc_rdma._core.protocols.cma_policy cimport copy_unaided, goes_unaided
from osc_rdma._core.protocols.put_get cimport HOLD_GIL, move
from osc_rdma._core.target cimport Target, aim_at_memory, has_copier, is_in_range
from osc_rdma._transports.transfer cimport ACCUMULATE, Transfer, is_contiguous


cdef int perform_dynamic(Domain domain, Target target, Transfer *transfer) except -1
cdef int perform_or_defer_transfer(Domain domain, Target target, Transfer *transfer) except -1
cdef int dispatch_device(Domain domain, Target target, Transfer *transfer) except -1
cdef int check_range(Target target, const Transfer *transfer) except -1
cdef int out_of_range(Target target, const Transfer *transfer) except -1


cdef inline int dispatch(Domain domain, Target target, Transfer *transfer) except -1:
    if transfer.on_device or transfer.source.device or transfer.result.device:
        return dispatch_device(domain, target, transfer)
    if transfer.kind == ACCUMULATE:
        return accumulate(domain, target, transfer)
    return move(domain, target, transfer)


cdef inline int perform_now(Domain domain, Target target, Transfer *transfer) except -1:
    if target.regions is not None:
        return perform_dynamic(domain, target, transfer)
    aim_at_memory(transfer, target)
    transfer.on_device = target.on_device
    if has_copier(target) and goes_unaided(domain, target, transfer) and copy_unaided(domain, target, transfer):
        return 0
    return dispatch(domain, target, transfer)


cdef inline int perform_unobserved(Domain domain, Target target, Transfer *transfer) except -1:
    if transfer.target.bytes < HOLD_GIL and is_contiguous(transfer) and not (transfer.completion or domain.defers):
        if not (transfer.source.device or transfer.result.device) and try_perform(domain, target, transfer, NULL):
            return 0
    if target.regions is None and not is_in_range(target, transfer.target.low, transfer.target.high):
        return out_of_range(target, transfer)
    if domain.defers:
        return perform_or_defer_transfer(domain, target, transfer)
    return perform_now(domain, target, transfer)


cdef inline int perform(Domain domain, Target target, Transfer *transfer) except -1:
    """Check a transfer's range, and begin it. Its `target` holds displacements in bytes."""
    if transfer.target.bytes == 0:
        return 0
    if target.observer is not None:
        return target.observer.start(transfer)
    return perform_unobserved(domain, target, transfer)
