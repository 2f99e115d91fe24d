"""The regions that this rank has attached to a dynamic window.

Attach registers first and publishes last. Detach unpublishes, lets transfers in flight drain, and then releases.
"""

cimport cython

from osc_rdma._core.domain cimport peer_of
from osc_rdma._core.sync.remote_counters cimport RemoteCounters, fetch_add, layout, offset_of, read
from osc_rdma._memory cimport segments
from osc_rdma._memory.device.foreign cimport DeviceBuffer
from osc_rdma._memory.region_table cimport DEVICE, SHAREABLE, Region
from osc_rdma._system.atomics cimport load
from osc_rdma._system.wait cimport ANYONE, Waiter, begin, end, pause
from osc_rdma._transports.transfer cimport LENT

from mpi4py import MPI

from osc_rdma._memory.heap import Allocation
from osc_rdma._system.errors import Error, as_error
from osc_rdma._transports.interface import Memory, Role


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Held:
    """What a region keeps alive."""


@cython.final
cdef class Attachments:
    def __init__(self, Domain domain not None):
        def make_block(size):
            block = Allocation(size).reserve()
            return block, transport.register(Memory(Role.REGION, block.address, size)).key if transport else 0

        transport, registered = domain.plan.keyed, domain.memory.registrations.get(Role.DATA)
        if transport is not None and transport.capabilities.applies:  # the target looks its regions up itself
            self.recall = transport.recall if registered.rdma_key == LENT else None
            transport, self.key = None, registered.key
        self.domain, self.transport, self.reaches_ordinary = domain, transport, domain.plan.reaches_ordinary
        self.table = RegionTable(domain.memory.control_address + offset_of(&layout().anchor), make_block)
        self.held, self.empty, self.undrained = {}, {}, []
        self.changing = Guard(domain.team, compiled=transport is None)
        domain.held.append(self)

    cpdef int attach(self, i64 base, i64 address, i64 size, owner) except -1:
        """Expose `size` bytes at `address` as the displacements from `base` on, and keep `owner` alive meanwhile."""
        cdef bint on_device = type(owner) is DeviceBuffer
        cdef Region region = Region(base, size, address, self.key, 0)
        cdef const Region *other
        cdef Held held
        if size == 0:  # nothing can reach it, and it overlaps nothing
            self.empty[base] = self.empty.get(base, 0) + 1
            return 0
        if segments.holds(address, size):
            region.flags |= SHAREABLE
        elif not self.reaches_ordinary and not on_device:
            raise Error(MPI.ERR_RMA_ATTACH, "no allowed transport reaches ordinary memory; see osc_rdma.empty")
        transport = self.domain.devices() if on_device else self.transport
        self.changing.acquire()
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
                if on_device:
                    held.registration = transport.expose(owner)
                    region.key, region.flags = held.registration.key, DEVICE | held.registration.rdma_key
                elif transport is not None:
                    held.registration = transport.register(Memory(Role.REGION, address, size))
                    region.key = held.registration.key
                self.held[base] = held
                self.table.publish(&region)
            except (MemoryError, MPI.Exception) as error:
                self.held.pop(base, None)
                if held.registration is not None:
                    held.registration.release()
                raise Error(MPI.ERR_RMA_ATTACH, str(as_error(error))) from None
        finally:
            self.changing.release()
        return 0

    cpdef int detach(self, i64 base, i64 size) except -1:
        """As in MPI, the base alone names a region. The size only tells an empty region from one at the same place."""
        cdef Held held
        if self.empty and base in self.empty and (size == 0 or base not in self.held):
            self.empty[base] -= 1
            if not self.empty[base]:
                del self.empty[base]
            return 0
        self.changing.acquire()
        try:
            held = self.held.get(base)
            if held is None:
                held = self.interrupted(base)
            elif held.references > 1:
                held.references -= 1
                return 0
            else:
                del self.held[base]
                self.table.remove(base)
                held.base, held.drained_at = base, load(&self.table.anchor.detaches) + 1
                try:
                    self.drain(held.drained_at)
                finally:
                    if self.drained < held.drained_at or held.registration is not None or self.recall is not None:
                        self.undrained.append(held)
            self.release_drained()
        finally:
            self.changing.release()
        return 0 if self.drained >= held.drained_at else self.wait_for_drain(held.drained_at)

    cdef Held interrupted(self, i64 base):
        """The region whose `detach` has yet to finish."""
        cdef Held held
        for held in self.undrained:
            if held.base == base:
                return held
        raise Error(MPI.ERR_RMA_ATTACH, f"no attached region begins at {base:#x}")

    cdef int wait_for_drain(self, i64 detaches) except -1:
        """The lock is free during each pause, for other threads and for signal handlers."""
        cdef Waiter waiter
        begin(&waiter, NULL)
        try:
            while self.drained < detaches:
                pause(&waiter, self.domain.team, ANYONE)
                with self.changing:
                    self.drain(detaches)
                    self.release_drained()
        finally:
            end(&waiter)
        return 0

    cdef int drain(self, i64 detaches) except -1:
        """Bring `drained` as near to `detaches` as is possible without waiting.

        Transfers count themselves on the side that the parity of the anchor's `detaches` names. So raising that closes
        a side, and it is raised again only once that side is empty.
        """
        self.domain.require_open()
        cdef RemoteCounters control = peer_of(self.domain, self.domain.rank).control
        while self.drained < detaches:
            if load(&self.table.anchor.detaches) == self.drained:
                fetch_add(control, offset_of(&layout().anchor.detaches), 1)
            if read(control, offset_of(&layout().anchor.in_flight[self.drained & 1])):
                break
            self.drained += 1
        return 0

    cdef int release_drained(self) except -1:
        cdef Held held
        while self.undrained and (<Held>self.undrained[0]).drained_at <= self.drained:
            if self.recall is not None:
                self.recall(self.key, (<Held>self.undrained[0]).base)
            held = self.undrained.pop(0)
            if held.registration is not None:
                held.registration.release()
        return 0
