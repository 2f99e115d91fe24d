"""Begin a put or a get whose memory has been found: by a copy if that is mapped, and otherwise along the route."""

from osc_rdma._core.domain cimport mark_dirty
from osc_rdma._core.sync.remote_counters cimport RemoteCounters, signal
from osc_rdma._core.target cimport count_mapped, is_pending, way_for
from osc_rdma._datatypes.layout cimport copy_span
from osc_rdma._system.atomics cimport fetch_add, poke
from osc_rdma._transports.endpoint cimport count_transfer
from osc_rdma._transports.transfer cimport PUT, is_contiguous

from mpi4py import MPI

from osc_rdma._system.errors import Denied, Error

cdef enum:
    SHARED_FROM = 524288  # bytes, from which a target's agent is offered a part of an immediate copy


cdef int issue(Domain domain, Target target, Endpoint endpoint, Transfer *transfer) except -1:
    if endpoint is None:
        cause = f"no allowed transport reaches ordinary memory of rank {target.rank}"
        raise Error(MPI.ERR_UNSUPPORTED_OPERATION, cause)
    count_transfer(endpoint, transfer.target.bytes)
    if endpoint.immediate:
        if transfer.target.bytes >= SHARED_FROM and is_contiguous(transfer) and target.endpoint is not None:
            return target.endpoint.share(endpoint, transfer)
        return endpoint.start(transfer)
    try:
        endpoint.start(transfer)
    finally:
        mark_dirty(domain, target)
    if endpoint.applies:
        transfer.notify = 0
    return 0


cdef int move(Domain domain, Target target, Transfer *transfer) except -1:
    cdef Endpoint endpoint
    if not transfer.mapped:
        endpoint = way_for(target, transfer)
        if endpoint is None and transfer.on_device:
            endpoint = add_device(domain, target, transfer)
        try:
            return issue(domain, target, endpoint, transfer)
        except Denied:
            if target.endpoint is None:
                raise
            poke(&target.is_copier_refused, True)
        return issue(domain, target, target.endpoint, transfer)
    count_mapped(target, transfer.target.bytes)
    if transfer.target.bytes < HOLD_GIL:
        copy_mapped(transfer)
        return 0
    mappings = domain.memory  # another thread may free the domain meanwhile
    with nogil:
        copy_mapped(transfer)
    del mappings
    return domain.require_open()


cdef Endpoint add_device(Domain domain, Target target, const Transfer *transfer):
    endpoint = domain.devices().endpoint(target.rank)
    if way_for(target, transfer) is None:  # or another thread was quicker
        poke(&target.has_one_queue, False)
        target.route = [*target.route, endpoint]
    return way_for(target, transfer)


cdef inline void copy_mapped(const Transfer *transfer) noexcept nogil:
    if transfer.kind == PUT:
        copy_span(&transfer.target, transfer.shift, &transfer.source, 0)
    else:
        copy_span(&transfer.result, 0, &transfer.target, transfer.shift)


cdef int finish_and_signal(Target target, i64 offset, i64 value, bint awaited) except -1:
    """Add to a word of the target's once its transfers are done. A flush must follow: the two may travel together.

    They do if the word is not mapped, or if it is `awaited` by the target itself, which then learns of it sooner.
    """
    cdef RemoteCounters control = target.control
    if is_pending(target):
        if (awaited or control.mapped == NULL) and target.can_follow():
            target.endpoint.signal(control.remote, offset, value, True)
            fetch_add(&target.issued, 1)
            return 0
        target.complete(False)
    return signal(control, offset, value)
