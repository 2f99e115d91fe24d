"""The common transfers and flushes, which touch no Python object and so need no GIL. Every caller tries these first.

Each returns a status: True if it has done its work, or False to leave that to the general path, which has the GIL.
That connects, looks up regions, waits for long, drives plug-ins, and raises the errors.

A caller without the GIL must hold the domain's table and memory. What it shares with other threads is guarded by
`Domain.dirty_lock`, `Regions.lock`, `Target.counters_lock`, the accumulate lock and the endpoints' own locks.
"""

from cpython.ref cimport PyObject

from osc_rdma._core.domain cimport IN_PLACE, mark_dirty
from osc_rdma._core.protocols.cma_policy cimport BY_ENDPOINT, UNAIDED, Way, choose_way, try_unaided
from osc_rdma._core.regions.region_cache cimport Known, Regions, aim_at_region
from osc_rdma._core.target cimport (
    CounterBlock, aim_at_memory, counter_offset, counters_of, is_in_range, raise_completed,
)
from osc_rdma._memory.region_table cimport DEVICE, contains, enter, leave
from osc_rdma._system cimport spin_lock
from osc_rdma._system.atomics cimport Bell, acquire, fetch_add, load, peek, release, ring
from osc_rdma._transports.endpoint cimport count_transfer

cdef enum:
    MOST_FLUSHED = 64  # targets. With more, the GIL is a small part of the cost


cdef bint try_perform(Domain domain, Target target, Transfer *transfer, const Keeper *keeper) noexcept nogil:
    """Begin a transfer that is contiguous, not empty, between host memories, and without a completion."""
    if target.regions is not None:
        return try_dynamic(domain, target, <Regions>target.regions, transfer, keeper)
    if not is_in_range(target, transfer.target.low, transfer.target.high) or target.on_device:
        return False
    aim_at_memory(transfer, target)
    cdef Way way = UNAIDED if transfer.mapped else choose_way(domain, target, transfer, keeper == NULL)
    if way == UNAIDED:
        return try_from_here(domain, target, transfer)
    return way == BY_ENDPOINT and try_by_endpoint(domain, target, transfer, keeper)


cdef inline bint try_dynamic(Domain domain, Target target, Regions regions, Transfer *transfer,
                             const Keeper *keeper) noexcept nogil:
    """Only in the region that was found last."""
    cdef Known known = regions.copy_known()
    if not contains(&known.region, transfer.target.low, transfer.target.high) or known.region.flags & DEVICE:
        return False
    if domain.has_own_atomics or (regions.anchor and load(&regions.anchor.detaches) != known.detaches):
        return False
    aim_at_region(transfer, target, &known)
    cdef Way way = UNAIDED if transfer.mapped else choose_way(domain, target, transfer, keeper == NULL)
    if way == BY_ENDPOINT:  # the agent checks again, and holds the region
        return try_by_endpoint(domain, target, transfer, keeper)
    if way != UNAIDED or not enter(regions.anchor, known.detaches):
        return False
    cdef bint is_done = try_from_here(domain, target, transfer)
    leave(regions.anchor, known.detaches)
    return is_done


cdef inline bint try_from_here(Domain domain, Target target, const Transfer *transfer) noexcept nogil:
    if not transfer.mapped:
        return try_unaided(target, transfer)
    cdef i64 offset = transfer.target.address
    cdef Operands operands = Operands(
        <char *>transfer.source.address, transfer.compare, <char *>transfer.result.address)
    return try_mapped(domain, target, transfer.kind, transfer.operator, <char *>(transfer.shift + offset), offset,
                      transfer.target.bytes, operands)


cdef inline bint try_by_endpoint(Domain domain, Target target, Transfer *transfer, const Keeper *keeper) noexcept nogil:
    if target.endpoint is None or (transfer.kind == ACCUMULATE and domain.accumulates != IN_PLACE):
        return False
    if not target.endpoint.try_start(transfer, keeper):
        if transfer.notify and target.endpoint.applies:  # the data may be queued, and must not land after the next try
            mark_dirty(domain, target)
        return False
    count_transfer(target.endpoint, transfer.target.bytes)
    mark_dirty(domain, target)
    transfer.notify = 0
    return True


cdef bint try_notified(Domain domain, Target target, Transfer *transfer, const Keeper *keeper,
                       i64 index) noexcept nogil:
    """A put or a get that counts, once the general path has found the target's counters.

    After False the data may have moved, but nothing has been counted.
    """
    cdef CounterBlock counters = counters_of(target)
    if not 0 <= index < counters.count:
        return False
    transfer.notify, transfer.counters = counter_offset(index), counters.remote
    if not try_perform(domain, target, transfer, keeper):
        return False
    if not transfer.notify:  # it has travelled with the data
        return True
    if not (counters.mapped and try_flush(target, False)):
        return False
    fetch_add(<i64 *>(counters.mapped + transfer.notify), 1)
    ring(<Bell *>counters.mapped)
    return True


cdef bint try_complete(Target target, bint local) noexcept nogil:
    cdef i64 issued = acquire(&target.issued)  # pairs with `mark_dirty`: the endpoint knows of that many transfers
    if not (peek(&target.has_one_queue) and target.endpoint.try_flush(local, True)):
        return False
    if not local:
        raise_completed(target, issued)
        release(&target.reported, issued)
    return True


cdef bint try_flush_all(Domain domain, bint local) noexcept nogil:
    """All targets are asked first, so their round trips overlap."""
    cdef (PyObject *)[MOST_FLUSHED] targets
    cdef PyObject *target = NULL
    cdef int count = 0, index
    if peek(<i64 *>&domain.first_dirty):
        spin_lock.lock(&domain.dirty_lock)
        target = domain.first_dirty
        while target != NULL and count < MOST_FLUSHED and peek(&(<Target>target).has_one_queue):
            targets[count] = target
            target = (<Target>target).next_dirty
            count += 1
        spin_lock.unlock(&domain.dirty_lock)
    if target:
        return False
    for index in range(count):
        (<Target>targets[index]).endpoint.try_flush(local, False)
    for index in range(count):
        if not try_complete(<Target>targets[index], local):
            return False
    if count:
        domain.drop_completed()
    order_mapped(local)
    return True
