"""Complete a target's transfers, and report their failures.

A flush notes how far the target's endpoint has got, and finishes once that mark is reached. So what other threads
submit meanwhile can't hold it up. Only `finish_flush` waits, and only queues and errors in Python need the GIL.
"""

from libc.errno cimport ENOMEM
from libc.stdlib cimport free, malloc

from osc_rdma._core.target cimport Peer, is_pending
from osc_rdma._system cimport spin_lock
from osc_rdma._system.atomics cimport exchange, load, poke, release
from osc_rdma._transports.endpoint cimport Endpoint, empty_mark, fail, push, raise_to, wait_for
from osc_rdma._transports.transfer cimport FAILED

cdef enum:
    FEW = 16  # targets, whose flushes lie on the stack


cdef int begin_flush(Flush *flush, Target *target, bint local, bint has_gil) except -1 nogil:
    # Pairs with `mark_dirty`: the endpoint, or the flag below, knows of that many transfers.
    flush.target, flush.issued = target, acquire(&target.issued)
    empty_mark(&flush.mark, 0, local)
    if peek(&target.has_other_queues):
        if not has_gil:
            return NEEDS_PYTHON
        flush.issued = empty_other_queues(<Peer>target.peer, local)
    if target.endpoint:
        (<Endpoint>target.endpoint).mark(&flush.mark)
    return DONE


cdef i64 empty_other_queues(Peer peer, bint local) except -1 with gil:
    """Return how many transfers are then complete, or with the endpoint."""
    if peer.observer is not None:
        peer.observer.complete_all(local)
    if peer.deferred is not None:
        peer.deferred.send()
    # A transfer's own flush leaves out those that are deferred or staged.
    cdef bint is_partial = peer.in_transfer or peer.holds_back or (peer.is_staging and peer.device is not None)
    cdef i64 issued = acquire(&peer.target.completed if is_partial else &peer.target.issued)
    if peer.device is not None:
        peer.device.complete_all(local)
    return issued


cdef int push_flush(const Flush *flush, bint has_gil) except -1 nogil:
    """Send what it waits for. Unlike the others, this returns the endpoint's status: NO_CREDIT if it is under way."""
    return push(<Endpoint>flush.target.endpoint, &flush.mark, has_gil) if flush.target.endpoint else DONE


cdef int finish_flush(const Flush *flush, bint has_gil) except -1 nogil:
    if flush.target.endpoint and wait_for(<Endpoint>flush.target.endpoint, &flush.mark, has_gil):
        return NEEDS_PYTHON
    if not flush.mark.local:
        raise_to(&flush.target.completed, flush.issued)
    return DONE


cdef int complete_transfers(Target *target, bint local, bint has_gil) except -1 nogil:
    cdef Flush flush
    end_stream(target.origin)
    return is_pending(target) and (begin_flush(&flush, target, local, has_gil) or finish_flush(&flush, has_gil))


cdef int report(Target *target, bint has_gil) except -1 nogil:
    """Raise, once, if a transfer that is now complete has failed, and had no completion of its own to tell."""
    cdef i64 completed = acquire(&target.completed)
    if peek(&target.has_other_queues) or (target.endpoint and (<Endpoint>target.endpoint).has_rejections()):
        if not has_gil:
            return NEEDS_PYTHON
        raise_failure(<Peer>target.peer)
    raise_to(&target.reported, completed)
    return DONE


cdef int raise_failure(Peer peer) except -1 with gil:
    cdef i64 low, high
    if peer.late_error is not None:
        error, peer.late_error = peer.late_error, None
        raise error
    if peer.endpoint is not None and peer.endpoint.take_rejection(None, &low, &high):
        raise peer.refusal(low, high)
    return 0


cdef int flush_dirty(Origin *origin, bint local, int steps, bint has_gil) except -1 nogil:
    """After an error the list stays as it is, so that the next call reports the other targets' errors."""
    cdef Flush[FEW] few
    cdef Flush *flushes = few
    cdef Target *target
    cdef i64 count = 0
    cdef int status = DONE
    if peek(&origin.dirty_count):
        spin_lock.lock(&origin.dirty_lock)
        if origin.dirty_count > FEW:
            flushes = <Flush *>malloc(origin.dirty_count * sizeof(Flush))
        target = origin.first_dirty
        while target and flushes:
            flushes[count].target, target = target, target.next_dirty
            count += 1
        spin_lock.unlock(&origin.dirty_lock)
        if flushes == NULL:
            return fail(FAILED, target.rank, ENOMEM, NULL, has_gil)
        try:
            status = flush_each(flushes, count, local, steps, has_gil)
        finally:
            if flushes != &few[0]:
                free(flushes)
        if status == DONE and steps & REPORT:
            drop_reported(origin)
    if steps & COMPLETE:
        end_stream(origin)
        fence()
    return status


cdef inline int flush_each(Flush *flushes, i64 count, bint local, int steps, bint has_gil) except -1 nogil:
    """All targets are asked first, so their round trips overlap."""
    cdef i64 index
    for index in range(count if steps & COMPLETE else 0):
        flushes[index].issued = -1
        if is_pending(flushes[index].target):
            if begin_flush(&flushes[index], flushes[index].target, local, has_gil):
                return NEEDS_PYTHON
            if count > 1:
                push_flush(&flushes[index], has_gil)
    for index in range(count if steps & COMPLETE else 0):
        if flushes[index].issued >= 0 and finish_flush(&flushes[index], has_gil):
            return NEEDS_PYTHON
    for index in range(count if steps & REPORT else 0):
        if report(flushes[index].target, has_gil):
            return NEEDS_PYTHON
    return DONE


cdef void drop_reported(Origin *origin) noexcept nogil:
    """One that another thread has completed stays until that thread has looked for its errors."""
    cdef Target **place = &origin.first_dirty
    spin_lock.lock(&origin.dirty_lock)
    while place[0]:
        exchange(&place[0].is_dirty, 0)
        if load(&place[0].issued) == load(&place[0].reported):
            place[0] = place[0].next_dirty
            poke(&origin.dirty_count, origin.dirty_count - 1)
        else:
            release(&place[0].is_dirty, 1)
            place = &place[0].next_dirty
    spin_lock.unlock(&origin.dirty_lock)
