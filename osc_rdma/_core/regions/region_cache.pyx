"""What an origin knows of one target's attached regions.

A mapped table is searched in place. Otherwise the origin keeps a table of its own, trusts a hit in it, and asks on a
miss: the target's agent, or, with primitives alone, the target's table by gets. Only those gets, and the mapping of a
further segment, need the GIL.
"""

cimport cython
from cpython.ref cimport PyObject

from osc_rdma._core.flush cimport complete_transfers
from osc_rdma._core.sync.remote_counters cimport fetch_add, layout, offset_of, read
from osc_rdma._memory.peer_heap cimport PeerSegment
from osc_rdma._memory.region_table cimport (
    DEVICE, FOUND, IN_FLUX, MOVED, SHAREABLE, Leaf, Search, contains, fetch_leaf, search,
)
from osc_rdma._system cimport signals, spin_lock
from osc_rdma._system.atomics cimport acquire, load, peek, poke
from osc_rdma._system.wait cimport Progress, Waiter, begin, pause
from osc_rdma._transports.endpoint cimport Completion, Endpoint, new_completion, start_bytes
from osc_rdma._transports.transfer cimport (
    DONE, GET, LOCK_BUSY, MAPPED, NEEDS_PYTHON, NOT_CONNECTED, ON_DEVICE, ORDINARY, REGION_UNKNOWN, SPLIT, Aim, Remote,
    holds_gil,
)

cdef extern from "Python.h" nogil:  # a tuple never changes
    Py_ssize_t PyTuple_GET_SIZE(PyObject *items)
    PyObject *PyTuple_GET_ITEM(PyObject *items, Py_ssize_t index)

cdef Region NOWHERE = Region(0, 0, 0, 0, 0)
cdef i64 DETACHES = offset_of(&layout().anchor.detaches)


@cython.final
cdef class Regions:
    """`anchor` is the address here of the anchor of the target's table, or 0."""

    def __init__(self, i64 anchor, PeerHeap heap, bint by_gets, bint drains):
        self.anchor, self.heap, self.by_gets, self.drains = <Anchor *>anchor, heap, by_gets, drains
        self.segments, self.cache, self.checked_in = (), RegionTable(), -1

    def forget(self):
        revalidate(self, -1)

    cdef bint is_checked_in(self, const Target *target) noexcept nogil:
        return not self.by_gets or peek(&self.checked_in) == peek(&target.origin.epoch)

    cdef bint knows(self, i64 low, i64 high) noexcept:
        """Whether a cached region holds these bytes."""
        spin_lock.lock(&self.lock)
        cdef bint is_known = find_cached(self, low, high) == DONE
        spin_lock.unlock(&self.lock)
        return is_known

    cdef Status aim(self, Target *target, Transfer *transfer) noexcept nogil:
        """By what is known or mapped. Any other status than DONE is for `locate`."""
        cdef Status status = REGION_UNKNOWN
        spin_lock.lock(&self.lock)
        if self.anchor:
            status = find_mapped(self, transfer.target.low, transfer.target.high, &transfer.aim.shift)
        elif self.is_checked_in(target):
            status = find_cached(self, transfer.target.low, transfer.target.high)
        if status == DONE:
            aim_at_region(self, target, transfer, &self.known)
        spin_lock.unlock(&self.lock)
        return status

    cdef int locate(self, Target *target, Transfer *transfer) except -1 nogil:
        """Aim a transfer, whatever that waits for. Return 0; or to a caller without the GIL, NEEDS_PYTHON."""
        cdef Waiter waiter
        cdef int status = DONE
        begin(&waiter, NULL)
        waiter.has_gil, transfer.aim.is_known = holds_gil(transfer), False
        while not transfer.aim.is_known and (status := self.aim(target, transfer)) != DONE:
            if status == LOCK_BUSY:
                status = pause(&waiter, <Progress>target.origin.progress, target.rank)
            elif self.anchor == NULL and not self.by_gets:
                status = ask_agent(self, target, transfer)
            else:
                status = not holds_gil(transfer) or find_in_python(self, <Peer>target.peer, transfer)
            if status:
                return NEEDS_PYTHON
        return DONE

    cdef bint needs_round_trips(self, const Transfer *transfer) noexcept:
        """A key must be the region's current one, and outlive the transfer."""
        cdef const Aim *aim = &transfer.aim
        return self.by_gets and (self.drains or aim.remote.key) and aim.memory == ORDINARY and not aim.is_entered

    cdef bint with_round_trips(self, Peer peer, Transfer *transfer, Step step) except -1:
        """`enter` and `leave`, by a transport's own atomics. The transfer is then complete, or must be aimed anew."""
        cdef i64 count = offset_of(&layout().anchor.in_flight[transfer.aim.detaches & 1]), current
        transfer.completion = NULL
        signals.defer()
        try:
            fetch_add(peer.control, count, 1)
            try:
                if (current := read(peer.control, DETACHES)) == transfer.aim.detaches:
                    transfer.aim.is_entered = True
                    step(peer, transfer)
                    complete_transfers(&peer.target, False, True)
                    return True
            finally:
                fetch_add(peer.control, count, -1)
        finally:
            signals.resume()
        revalidate(self, current)
        transfer.aim.is_known = False
        return False


cdef inline void aim_at_region(Regions self, const Target *target, Transfer *transfer,
                               const Known *known) noexcept nogil:
    cdef const Region *region = &known.region
    cdef Remote remote = Remote(region.address - region.base, region.key, target.remote.rdma_key)
    transfer.aim = Aim(True, False, MAPPED if known.mapped else ORDINARY, remote, known.shift, target.control,
                       self.anchor, known.detaches, region.base + region.size)
    if not contains(region, transfer.target.low, transfer.target.high):
        transfer.aim.memory = SPLIT
    elif region.flags & DEVICE:
        transfer.aim.memory, transfer.aim.remote.rdma_key = ON_DEVICE, region.flags ^ DEVICE


cdef void revalidate(Regions self, i64 detaches) noexcept:
    spin_lock.lock(&self.lock)
    if detaches != self.known.detaches or detaches < 0:
        self.known = Known(NOWHERE, detaches, False, 0)
        self.cache.forget()
    spin_lock.unlock(&self.lock)


# These three need the lock. The first two make `known` the region that holds byte `low`.

cdef inline Status find_cached(Regions self, i64 low, i64 high) noexcept nogil:
    """A cached region will do only if it reaches `high` too."""
    if contains(&self.known.region, low, high):
        return DONE
    cdef const Region *region = self.cache.overlapping(low, 1)
    if region == NULL or not contains(region, low, high):
        return REGION_UNKNOWN
    self.known.region = region[0]
    return DONE


cdef inline Status find_mapped(Regions self, i64 low, i64 high, i64 *unmapped) noexcept nogil:
    """NOT_CONNECTED: the segment that holds the target's address `unmapped` must be mapped first."""
    cdef i64 detaches = load(&self.anchor.detaches), shift = 0
    cdef Region found
    cdef Search outcome
    if detaches == self.known.detaches and contains(&self.known.region, low, high):
        return DONE
    while (outcome := search(self.anchor, self.table, self.table_shift, low, &found)) == MOVED:
        unmapped[0] = acquire(&self.anchor.table)  # pairs with the release in `RegionTable.move_to`
        if not find_shift(self, unmapped[0], &self.table_shift):
            return NOT_CONNECTED
        self.table = unmapped[0]
    if outcome == IN_FLUX:
        return LOCK_BUSY
    if outcome != FOUND:
        found = NOWHERE
    if found.flags & SHAREABLE and not find_shift(self, found.address, &shift):
        unmapped[0] = found.address
        return NOT_CONNECTED
    cdef bint is_mapped = self.heap is None or found.flags & SHAREABLE
    self.known = Known(found, detaches, is_mapped, found.address - found.base + shift)
    return DONE


cdef inline bint find_shift(Regions self, i64 address, i64 *shift) noexcept nogil:
    cdef Py_ssize_t index
    cdef PyObject *segment
    for index in range(PyTuple_GET_SIZE(<PyObject *>self.segments)):
        segment = PyTuple_GET_ITEM(<PyObject *>self.segments, index)
        if (<PeerSegment>segment).holds(address):
            shift[0] = (<PeerSegment>segment).shift
            return True
    return self.heap is None


cdef int ask_agent(Regions self, Target *target, Transfer *transfer) except -1 nogil:
    cdef Known found = Known(NOWHERE, 0, False, 0)
    if (<Endpoint>target.endpoint).look_up(target.remote, transfer.target.low, &found.region, holds_gil(transfer)):
        return NEEDS_PYTHON
    remember(self, &found.region)
    aim_at_region(self, target, transfer, &found)
    return DONE


cdef void remember(Regions self, const Region *region) noexcept nogil:
    """Not one on a device: its key and its descriptor end with it, even if the same bytes are attached again."""
    if region.size and not region.flags & DEVICE:
        spin_lock.lock(&self.lock)
        self.cache.remember(region)
        self.known.region = NOWHERE  # which it may have replaced
        spin_lock.unlock(&self.lock)


cdef int find_in_python(Regions self, Peer peer, Transfer *transfer) except -1 with gil:
    cdef i64 epoch = peer.target.origin.epoch
    if self.anchor:
        return map_segment(self, peer, transfer.aim.shift)
    if self.is_checked_in(&peer.target):
        return read_leaf(self, peer, transfer)
    if self.cache.size:
        revalidate(self, read(peer.control, DETACHES))
    poke(&self.checked_in, epoch)  # only now, or another thread would trust the cache during the read
    return 0


cdef int map_segment(Regions self, Peer peer, i64 address) except -1:
    try:
        segment = self.heap.segment_at(address)
    except OSError as error:
        raise peer.control.progress.unreachable(peer.rank, error) from None
    if segment is None:  # detached and freed since the search
        return 0
    # No thread is copying in a segment that has gone: `Detach` would have waited for it.
    old = self.segments
    new = (segment, *[each for each in old if (<PeerSegment>each).is_current()])
    spin_lock.lock(&self.lock)
    if self.segments is old:  # or else the caller comes back
        self.segments = new
    spin_lock.unlock(&self.lock)
    return 0


cdef int read_leaf(Regions self, Peer peer, Transfer *transfer) except -1:
    """Cache the leaf of the target's table that would hold the transfer's first byte, as the sequence lock allows."""
    cdef Waiter waiter
    cdef Leaf leaf
    cdef Remote control = peer.control.remote
    cdef i64 anchor = control.address + offset_of(&layout().anchor), low = transfer.target.low, index
    cdef Known found = Known(NOWHERE, read(peer.control, DETACHES), False, 0)
    begin(&waiter, NULL)
    while not fetch_leaf(fetch, peer.endpoint, anchor, control.key, low, &leaf):
        pause(&waiter, peer.control.progress, peer.rank)
    revalidate(self, found.detaches)
    for index in range(leaf.count):
        remember(self, &leaf.regions[index])
        if contains(&leaf.regions[index], low, low + 1):
            found.region = leaf.regions[index]
    aim_at_region(self, &peer.target, transfer, &found)
    return 0


cdef bytearray fetch(endpoint, i64 address, i64 key, i64 offset, i64 size):
    cdef bytearray data = bytearray(size)
    cdef Completion completion = new_completion(True, None)
    start_bytes(endpoint, GET, Remote(address, key, 0), offset, <i64><char *>data, size, <PyObject *>data, completion)
    completion.wait()
    return data
