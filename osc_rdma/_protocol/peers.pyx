"""The ranks of a window as one origin sees them: how each is reached, and which have unfinished transfers.

A rank that this origin never touches costs one empty place in a list.
"""

cimport cython

from osc_rdma._datatypes.layout cimport copy_span
from osc_rdma._protocol.words cimport signal

from mpi4py import MPI

from osc_rdma._system.errors import Error


@cython.final
cdef class Peer:
    def __init__(self, int rank, Words control not None, Endpoint endpoint, Endpoint direct):
        self.rank, self.control, self.endpoint, self.direct = rank, control, endpoint, direct
        self.unit, self.fragment_lock = 1, Guard(control.watch)

    def set_memory(self, i64 size, i64 unit, i64 address, i64 key, mapped_at):
        """`mapped_at` is the address of the memory here, or None."""
        self.size, self.unit, self.area = size, unit, Area(address, key)
        self.mapped, self.shift = mapped_at is not None, mapped_at or 0

    cdef int complete(self, bint local) except -1:
        cdef i64 issued = self.issued  # other threads may add to it while this one waits
        if issued != self.completed:
            if self.endpoint is not None:
                self.endpoint.flush(local)
            if self.device is not None:
                self.device.flush(local)
            if not local:
                self.completed = max(self.completed, issued)
        return 0

    cdef int ask(self, bint local) except -1:
        """Send what is batched, with the question that `complete` will wait on."""
        if self.issued != self.completed and self.endpoint is not None:
            self.endpoint.ask(local)
        return 0

    cdef bint can_follow(self) noexcept:
        """Whether a signal can travel behind all unfinished transfers."""
        return self.device is None and self.endpoint.applies

    cdef int report(self) except -1:
        """Raise, once, if the target has refused a transfer that is now complete."""
        cdef i64 low, high
        if self.endpoint is None or not self.endpoint.take_rejection(&low, &high):
            return 0
        if self.regions is None:
            raise Error(MPI.ERR_WIN, f"rank {self.rank} has freed the window, or could not read the origin buffer")
        self.regions.forget()
        raise Error(MPI.ERR_RMA_RANGE, f"bytes {low:#x}..{high:#x} are no longer attached on rank {self.rank}")


@cython.final
cdef class Peers:
    """`connect(rank)` makes a `Peer`, and `connect_device(rank)` the endpoint for its device memory."""

    def __init__(self, int rank, int size, connect, connect_device, Watch watch not None, Accumulates accumulates,
                 bint carried, bint careful):
        self.rank, self.size, self.connect, self.watch = rank, size, connect, watch
        self.connect_device, self.counter_guard = connect_device, Guard(watch)
        self.accumulates, self.carried, self.careful = accumulates, carried, careful
        self.table, self.touched, self.dirty = [None] * size, [], []

    cdef Peer add(self, int rank):
        cdef Peer peer = self.connect(rank)
        if self.table[rank] is None:  # or another thread was quicker
            self.table[rank] = peer
            self.touched.append(peer)
        return self.table[rank]

    def close(self):
        """Break the cycle through `connect`, so that the window's memory goes at once, and end any waits."""
        cdef Peer peer
        for peer in self.touched:
            peer.control.freed = True
        self.connect = self.connect_device = None

    cdef int complete_all(self, bint local) except -1:
        cdef Peer peer
        if len(self.dirty) > 1:
            for peer in self.dirty[:]:
                peer.ask(local)  # so that the round trips overlap
        if self.dirty:
            for peer in self.dirty[:]:
                peer.complete(local)
        fence()
        return 0

    cdef int report_all(self) except -1:
        cdef Peer peer
        cdef Py_ssize_t index = len(self.dirty)
        while index:
            index -= 1
            peer = self.dirty[index]
            if peer.issued == peer.completed:
                peer.listed = False
                self.dirty[index] = self.dirty[len(self.dirty) - 1]
                self.dirty.pop()
            peer.report()
        return 0


cdef int count_in(Peers peers, Peer peer) except -1:
    """Something has been begun that the next flush must wait for."""
    peer.issued += 1
    if not peer.listed:
        peer.listed = True
        peers.dirty.append(peer)
    return 0


cdef int issue(Peers peers, Peer peer, Endpoint endpoint, Transfer *transfer) except -1:
    """Begin a transfer on one of the peer's endpoints that need a flush."""
    if endpoint is None:
        raise Error(MPI.ERR_UNSUPPORTED_OPERATION, f"no allowed transport reaches ordinary memory of rank {peer.rank}")
    endpoint.operations += 1
    endpoint.bytes += transfer.target.bytes
    try:
        endpoint.start(transfer)
    finally:
        count_in(peers, peer)
    if endpoint.applies:
        transfer.notify = 0
    return 0


cdef int move(Peers peers, Peer peer, Transfer *transfer) except -1:
    """Begin a put or a get by the best way there is."""
    if transfer.mapped:
        peer.mapped_operations += 1
        peer.mapped_bytes += transfer.target.bytes
        if transfer.target.bytes < HOLD_GIL:
            copy_mapped(transfer)
        else:
            with nogil:
                copy_mapped(transfer)
        return 0
    if transfer.on_device:
        if peer.device is None:
            device = peers.connect_device(peer.rank)
            peer.device = peer.device or device  # another thread may have been quicker
        return issue(peers, peer, peer.device, transfer)
    if not goes_direct(peer, transfer):
        return issue(peers, peer, peer.endpoint, transfer)
    peer.direct.operations += 1
    peer.direct.bytes += transfer.target.bytes
    if transfer.target.bytes >= SHARED_FROM and is_contiguous(transfer) and peer.endpoint is not None:
        return peer.endpoint.share(peer.direct, transfer)
    return peer.direct.start(transfer)


cdef inline void copy_mapped(const Transfer *transfer) noexcept nogil:
    if transfer.kind == PUT:
        copy_span(&transfer.target, transfer.shift, &transfer.source, 0)
    else:
        copy_span(&transfer.result, 0, &transfer.target, transfer.shift)


cdef int finish_and_signal(Peer peer, i64 offset, i64 value, bint awaited) except -1:
    """Add to a word of the peer's once its transfers are done. A flush must follow: the two may travel together.

    They do if the word is not mapped, or if it is `awaited` by the peer itself, which then learns of it sooner.
    """
    cdef Words control = peer.control
    if peer.issued != peer.completed:
        if (awaited or control.mapped == NULL) and peer.can_follow():
            peer.endpoint.signal(control.area, offset, value, True)
            peer.issued += 1
            return 0
        peer.complete(False)
    return signal(control, offset, value)
