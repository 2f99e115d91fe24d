from cpython.list cimport PyList_GET_ITEM

from osc_rdma._datatypes.layout cimport Span, copy, string_copy_is_slow
from osc_rdma._protocol.words cimport Words
from osc_rdma._system.atomics cimport fence, i64
from osc_rdma._system.guard cimport Guard
from osc_rdma._system.wait cimport Watch, is_time_to_look, look_at_clock
from osc_rdma._transports.endpoint cimport ACCUMULATE, PUT, Area, Endpoint, Transfer, is_contiguous

cdef enum:
    HOLD_GIL = 65536  # bytes; larger copies let other threads run
    # Measured: a ring beats a system call on small blocks, which it batches, and loses once its two copies tell.
    DIRECT_FROM = 16384
    SHARED_FROM = 524288

cpdef enum Accumulates:
    IN_PLACE   # on mapped memory, or by the target's agent; else in fragments
    FRAGMENTS
    NATIVE

cdef enum Access:
    CLOSED
    LOCKING
    UNLOCKING  # the release is on its way, and the wait for it was interrupted
    STARTED    # from here on, operations are allowed
    SHARED
    EXCLUSIVE


cdef class Peer:
    cdef readonly int rank
    cdef i64 size, unit
    cdef Area area
    cdef bint mapped
    cdef i64 shift
    cdef Words control
    cdef public Words counters       # of notified access
    cdef public i64 counter_count
    cdef readonly Endpoint endpoint  # reaches all of the peer's memory; None if the others do
    cdef readonly Endpoint direct    # `cma`
    cdef readonly Endpoint device    # `cuda`, once it has been needed
    cdef public bint on_device       # the memory of a window that is not dynamic
    cdef public object regions       # of a dynamic window
    cdef Guard fragment_lock
    cdef Access access
    cdef bint unchecked              # the lock was taken with MODE_NOCHECK
    cdef bint holds_gate             # the lock includes the gate of the peer's host
    cdef bint listed
    cdef i64 issued, completed       # transfers on `endpoint` and `device`
    cdef readonly i64 mapped_operations, mapped_bytes

    cdef int complete(self, bint local) except -1
    cdef int ask(self, bint local) except -1
    cdef bint can_follow(self) noexcept
    cdef int report(self) except -1


cdef class Peers:
    cdef readonly int rank
    cdef int size
    cdef readonly list touched
    cdef list table, dirty
    cdef object connect, connect_device
    cdef Watch watch
    cdef readonly Guard counter_guard  # held to read this rank's counters through a carrier, and to take them from it
    cdef Accumulates accumulates
    cdef bint carried      # all atomics go through one transport, even to this rank
    cdef bint careful      # an access through that transport holds off `Detach`, at the cost of round trips
    cdef i64 epoch         # counts the epochs begun
    cdef bint synchronising  # a thread is in `Fence`, `Start` or `Complete`
    cdef i64 without_gil   # threads that are accumulating on mapped memory

    cdef Peer add(self, int rank)
    cdef int complete_all(self, bint local) except -1
    cdef int report_all(self) except -1


cdef int move(Peers peers, Peer peer, Transfer *transfer) except -1
cdef int finish_and_signal(Peer peer, i64 offset, i64 value, bint awaited) except -1
cdef int count_in(Peers peers, Peer peer) except -1
cdef int issue(Peers peers, Peer peer, Endpoint endpoint, Transfer *transfer) except -1


cdef inline Peer peer_of(Peers peers, int rank):
    cdef Peer peer = <Peer>PyList_GET_ITEM(peers.table, rank)
    return peer if peer is not None else peers.add(rank)


cdef inline int flush(Peer peer, bint local) except -1:
    if peer.issued != peer.completed:
        peer.complete(local)
        peer.report()
    if not local:
        fence()  # stores on mapped memory are visible before anything that this rank loads next
    return 0


cdef inline bint kernel_copy_is_slow(const Transfer *transfer) noexcept:
    cdef i64 target = transfer.area.address + transfer.target.address
    if transfer.kind == PUT:
        return string_copy_is_slow(target, transfer.source.address)
    return string_copy_is_slow(transfer.result.address, target)


cdef inline bint goes_direct(Peer peer, const Transfer *transfer) noexcept:
    cdef const Span *target = &transfer.target
    if peer.direct is None or peer.endpoint is None:
        return peer.direct is not None
    if target.shape == NULL:
        return target.bytes >= DIRECT_FROM and not (is_contiguous(transfer) and kernel_copy_is_slow(transfer))
    if target.shape.offsets:
        return target.shape.size >= DIRECT_FROM * target.shape.blocks
    return target.shape.runs[0].length >= DIRECT_FROM


cdef inline bint goes_by_agent(Peers peers, Peer peer, const Transfer *transfer) noexcept:
    if transfer.mapped or transfer.on_device or peer.endpoint is None:
        return False
    return peers.accumulates == IN_PLACE if transfer.kind == ACCUMULATE else not goes_direct(peer, transfer)


cdef inline int keep_mpi_going(Peers peers) except -1:
    """A loop that polls mapped memory never enters the MPI beneath, which may need that to deliver."""
    return look_at_clock(peers.watch, peers.carried) if is_time_to_look(peers.watch) else 0


cdef inline int put_or_get(Peers peers, Peer peer, Transfer *transfer) except -1:
    cdef i64 size = transfer.target.bytes
    cdef char *target = <char *>(transfer.target.address + transfer.shift)
    if not transfer.mapped or size >= HOLD_GIL or not is_contiguous(transfer):
        return move(peers, peer, transfer)
    peer.mapped_operations += 1
    peer.mapped_bytes += size
    if transfer.kind == PUT:
        copy(target, <char *>transfer.source.address, size)
    else:
        copy(<char *>transfer.result.address, target, size)
    return 0
