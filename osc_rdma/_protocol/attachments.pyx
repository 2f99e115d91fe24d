"""The regions that this rank has attached to a dynamic window.

Attach registers first and publishes last. Detach unpublishes, lets transfers in flight drain, and then releases.
"""

cimport cython

from osc_rdma._memory cimport segments
from osc_rdma._memory.table cimport DEVICE, SHAREABLE, Region
from osc_rdma._protocol.peers cimport peer_of
from osc_rdma._protocol.words cimport Words, fetch_add, layout, offset_of, read
from osc_rdma._system.atomics cimport load
from osc_rdma._system.wait cimport ANYONE

from mpi4py import MPI

from osc_rdma._memory.heap import Allocation
from osc_rdma._system.errors import Error, as_error
from osc_rdma._system.wait import until

ON_DEVICE = DEVICE  # the one flag that `attach` takes


@cython.final
@cython.internal
@cython.no_gc
@cython.freelist(8)
cdef class Held:
    cdef object owner, registration
    cdef i64 references
    cdef Held earlier


@cython.final
cdef class Attachments:
    """`registrations` is the carrier's, or None. Without `private_allowed`, peers reach shareable memory only."""

    def __init__(self, Peers peers not None, i64 anchor, registrations, bint private_allowed):
        def make_block(size):
            block = Allocation(size).reserve()
            return block, registrations.acquire(block.address, size).key if registrations else 0

        self.peers, self.registrations, self.private_allowed = peers, registrations, private_allowed
        self.table = RegionTable(anchor, make_block)
        self.held, self.empty = {}, {}

    cpdef int attach(self, i64 base, i64 address, i64 size, i64 flags, owner) except -1:
        """Expose `size` bytes at `address` as the displacements from `base` on, and keep `owner` alive meanwhile."""
        cdef Region region = Region(base, size, address, 0, flags)
        cdef const Region *other
        cdef Held held
        if size == 0:  # nothing can reach it, and it overlaps nothing
            self.empty[base] = self.empty.get(base, 0) + 1
            return 0
        if segments.holds(address, size):
            region.flags |= SHAREABLE
        elif not self.private_allowed and not flags:
            raise Error(MPI.ERR_RMA_ATTACH, "no allowed transport reaches ordinary memory; see osc_rdma.empty")
        take(self)
        try:
            other = self.table.overlapping(base, size)
            if other and (other.base != base or other.size != size):
                raise Error(MPI.ERR_RMA_ATTACH, f"bytes {base:#x}..{base + size:#x} overlap the attached region "
                                                f"{other.base:#x}..{other.base + other.size:#x}")
            if other:
                (<Held>self.held[base]).references += 1
                return 0
            held = Held.__new__(Held)
            held.owner, held.references = owner, 1
            try:
                if self.registrations is not None and not flags:
                    held.registration = self.registrations.acquire(address, size)
                    region.key = held.registration.key
                self.held[base] = held
                self.table.insert(&region)
            except (MemoryError, MPI.Exception) as error:
                self.held.pop(base, None)
                if held.registration is not None:
                    self.registrations.release(held.registration)
                raise Error(MPI.ERR_RMA_ATTACH, str(as_error(error))) from None
        finally:
            self.changing = False
        return 0

    cpdef int detach(self, i64 base, i64 size) except -1:
        """As in MPI, the base alone names a region. The size only tells an empty region from one at the same place."""
        cdef Held held
        if self.empty and base in self.empty and (size == 0 or base not in self.held):
            self.empty[base] -= 1
            if not self.empty[base]:
                del self.empty[base]
            return 0
        take(self)
        try:
            held = self.held.pop(base, None)
            if held is None:
                raise Error(MPI.ERR_RMA_ATTACH, f"no attached region begins at {base:#x}")
            held.references -= 1
            if held.references:
                self.held[base] = held
                return 0
            self.table.remove(base)
            held.earlier, self.undrained = self.undrained, held  # stays there if the wait is interrupted
            self.drain(held.earlier is not None)
            self.undrained = None
            while held is not None:
                if held.registration is not None:
                    self.registrations.release(held.registration)
                held = held.earlier
        finally:
            self.changing = False
        return 0

    cdef int drain(self, bint interrupted) except -1:
        """Wait out the transfers that found a region before now. Later ones count themselves on the other side."""
        cdef Words control = peer_of(self.peers, self.peers.rank).control
        cdef i64 side = load(&self.table.anchor.detaches) & 1
        if interrupted:  # the last drain did not finish
            control.wait_for(offset_of(&layout().anchor.in_flight[1 - side]), -1, 0, False, ANYONE)
        fetch_add(control, offset_of(&layout().anchor.detaches), 1)
        if read(control, offset_of(&layout().anchor.in_flight[side])):
            control.wait_for(offset_of(&layout().anchor.in_flight[side]), -1, 0, False, ANYONE)
        return 0


cdef inline int take(Attachments self) except -1:
    """One thread at a time changes the table: registering and draining let others run."""
    while self.changing:
        wait_for_others(self)
    self.changing = True
    return 0


cdef object wait_for_others(Attachments self):
    until(lambda: not self.changing, self.peers.watch)
