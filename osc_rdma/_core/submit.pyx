"""The one way of every transfer: find its memory, look up its protocol, and hand it to that.

`submit` never waits, runs no Python, and needs no GIL. Where it lacks something it says what, having done as much as it
could. `submit_waiting` removes that reason, and submits the rest.

A caller without the GIL must hold the domain's table and memory.
"""

from cpython.ref cimport PyObject

from osc_rdma._core.domain cimport keep_mpi_going
from osc_rdma._core.flush cimport complete_transfers
from osc_rdma._core.protocols.across_regions cimport across_regions, check_pieces
from osc_rdma._core.protocols.mapped cimport submit_mapped
from osc_rdma._core.protocols.on_device cimport device_of, finish_staged
from osc_rdma._core.protocols.remote_accumulate cimport accumulate_in_fragments
from osc_rdma._core.regions.region_cache cimport Regions
from osc_rdma._core.route cimport (
    ACROSS_REGIONS, AFTER_STAGED, BY_DEVICE, BY_ENDPOINT, DETACHED, FRAGMENTS, NATIVE_ACCUMULATE, NO_PROTOCOL, STAGED,
    Protocol, choose,
)
from osc_rdma._core.target cimport is_in_range, mark_dirty
from osc_rdma._system.atomics cimport i64, peek
from osc_rdma._system.wait cimport ANYONE, Progress, Waiter, begin, pause
from osc_rdma._transports.endpoint cimport (
    Completion, Endpoint, add_to_statistic, count_transfer, fail, follow, new_completion, remove_reason,
)
from osc_rdma._transports.transfer cimport (
    ACCUMULATE, DONE, GET, LOCK_BUSY, NEEDS_PYTHON, OUT_OF_RANGE, PUT, QUEUED, REGION_UNKNOWN, SPLIT, UNREACHABLE,
    Status, aim_at, describe_bytes, holds_gil,
)


cdef inline Status aim(Target *target, Transfer *transfer) noexcept nogil:
    if target.regions:
        return DONE if (<Regions>target.regions).aim(target, transfer) == DONE else REGION_UNKNOWN
    if not is_in_range(target, transfer.target.low, transfer.target.high):
        return OUT_OF_RANGE
    aim_at(transfer, target.memory, target.remote, target.shift, target.control)
    return DONE


cdef inline Status submit(Target *target, Transfer *transfer) noexcept nogil:
    cdef Status status = DONE if transfer.aim.is_known else aim(target, transfer)
    if status != DONE:
        return status
    cdef Protocol protocol = choose(target.route, transfer)
    if transfer.advance.done and protocol != transfer.protocol:
        protocol = DETACHED
    elif transfer.kind >= ACCUMULATE and peek(&target.staged_updates) and protocol != STAGED and protocol != BY_DEVICE:
        protocol = protocol if transfer.is_staged or transfer.advance.done else AFTER_STAGED
    transfer.protocol = protocol
    if protocol == BY_ENDPOINT:
        add_to_statistic(&target.origin.stream, 1)
        transfer.in_a_row = max(peek(&target.origin.stream), peek(&target.origin.last_stream))
        status = (<Endpoint>target.endpoint).submit(transfer)
        if status == QUEUED or (status != DONE and transfer.advance.done):
            mark_dirty(target)
        return status
    if protocol == NO_PROTOCOL:
        return UNREACHABLE
    return submit_mapped(target, transfer) if protocol < BY_ENDPOINT else NEEDS_PYTHON


cdef int submit_waiting(Target *target, Transfer *transfer) except -1 nogil:
    """Return 0; or to a caller without the GIL, NEEDS_PYTHON: it must take the GIL, and call again."""
    cdef Waiter waiter
    cdef int status
    cdef i64 done = -1
    while not transfer.advance.is_submitted:
        status = submit(target, transfer)
        if status <= QUEUED:
            transfer.advance.is_submitted = True
            return follow(<Endpoint>target.endpoint, transfer) if status == QUEUED and transfer.completion else DONE
        if status == LOCK_BUSY:
            if done != transfer.advance.done:  # this is a new wait. It has no bell, and so needs no `end`
                begin(&waiter, NULL)
                waiter.has_gil, done = holds_gil(transfer), transfer.advance.done
            status = pause(&waiter, <Progress>target.origin.progress, ANYONE)
        elif status == REGION_UNKNOWN:
            status = (<Regions>target.regions).locate(target, transfer)
        elif status == NEEDS_PYTHON:
            status = not holds_gil(transfer) or run_in_python(<Peer>target.peer, transfer)
        elif status == OUT_OF_RANGE or status == UNREACHABLE:
            status = fail(status, target.rank, target.size, &transfer.target, holds_gil(transfer))
        else:
            status = remove_reason(<Endpoint>target.endpoint, transfer, status)
        if status:
            return NEEDS_PYTHON
    return DONE


cdef int start_now(Peer peer, Transfer *transfer) except -1:
    cdef Domain domain = <Domain>peer.domain
    _mappings = domain.memory  # another thread may free the domain during a wait or a long copy
    submit_waiting(&peer.target, transfer)
    return 0 if not domain.is_freed else domain.require_open()


cdef int run_in_python(Peer peer, Transfer *transfer) except -1 with gil:
    """The protocols and the endpoints that need it. They may wait."""
    cdef Regions regions = <Regions>peer.regions
    if transfer.protocol == AFTER_STAGED:
        transfer.is_staged = True
        return finish_staged(peer)
    if regions is not None and regions.needs_round_trips(transfer):
        transfer.advance.is_submitted = regions.with_round_trips(peer, transfer, run_in_python)
        return 0
    cdef Protocol protocol = <Protocol>transfer.protocol
    if protocol == BY_ENDPOINT or (protocol == NATIVE_ACCUMULATE and peer.endpoint.accumulates(transfer.operator)):
        count_transfer(&peer.endpoint.counts, transfer)
        start_on(peer, peer.endpoint, transfer)
    elif protocol == NATIVE_ACCUMULATE or protocol == FRAGMENTS:
        if protocol == NATIVE_ACCUMULATE:  # fragments must not overtake the accumulates that were handed down
            complete_transfers(&peer.target, False, True)
        accumulate_in_fragments(peer, transfer, start_now)
    elif protocol == BY_DEVICE or protocol == STAGED:
        if transfer.aim.memory == SPLIT:
            check_pieces(peer, transfer)
        start_on(peer, device_of(peer, start_now), transfer)
        if not transfer.aim.is_known:
            return 0
    elif protocol == ACROSS_REGIONS:
        across_regions(peer, transfer, start_now)
    else:
        raise peer.refusal(transfer.target.low, transfer.target.high)
    transfer.advance.is_submitted = True
    return 0


cdef inline int start_on(Peer peer, Endpoint endpoint, Transfer *transfer) except -1:
    try:
        return endpoint.start(transfer)
    finally:
        mark_dirty(&peer.target)


cdef int check_range(Peer peer, const Transfer *transfer) except -1:
    """For a transfer that is to be submitted later."""
    if peer.regions is None:
        if is_in_range(&peer.target, transfer.target.low, transfer.target.high):
            return 0
        return fail(OUT_OF_RANGE, peer.rank, peer.target.size, &transfer.target, True)
    cdef Transfer aimed = transfer[0]
    if aim(&peer.target, &aimed) == REGION_UNKNOWN:
        (<Regions>peer.regions).locate(&peer.target, &aimed)
    return check_pieces(peer, transfer) if aimed.aim.memory == SPLIT else 0


def put_or_get(Domain domain not None, bint is_put, int rank, i64 offset, view):
    """For clients in Python. `view` is the local memory. The completion finishes once the bytes have arrived."""
    cdef Completion completion = new_completion(False, domain)
    cdef Transfer transfer
    keep_mpi_going(domain)
    domain.require_open()
    describe_bytes(&transfer, PUT if is_put else GET, offset, view.address, view.size, <PyObject *>view)
    transfer.completion = <PyObject *>completion
    start_transfer(domain.checked(rank), &transfer)
    return completion
