"""The memory that one rank holds for a window: its own, its control block, and what it maps of its neighbours'."""

cimport cython
from cpython.ref cimport Py_INCREF

from osc_rdma._core.sync.remote_counters cimport layout, offset_of
from osc_rdma._system.atomics cimport load

from osc_rdma._core.sync.remote_counters import control_size
from osc_rdma._memory.device.foreign import DeviceBuffer
from osc_rdma._memory.heap import Allocation
from osc_rdma._memory.segments import leave_to_viewers
from osc_rdma._transports.interface import Memory, Role

cdef object CONTROL = Role.CONTROL, DATA = Role.DATA, REGIONS = Role.REGIONS
cdef object new_tuple = tuple.__new__  # a named tuple's own constructor is bytecode
cdef list pinned = []  # of freed windows whose memory neighbours still view
Py_INCREF(pinned)  # they may do so after the interpreter has freed its objects


@cython.final
cdef class WindowMemory:
    def __init__(self, view, int ranks, parts=()):
        self.view, self.parts = view, parts
        self.on_device = type(view.owner) is DeviceBuffer
        self.control = Allocation(control_size(ranks)).reserve()
        self.control_address = self.control.address
        self.registrations, self.segments, self.views = {}, set(), {}
        self.maps_peers = True

    cpdef register(self, transport, bint dynamic):
        """Open the control block and the host memory to a transport, in place of any other."""
        self.release()
        control = self.control_address
        words = new_tuple(Memory, (CONTROL, control, self.control.size, control))
        self.registrations[CONTROL] = transport.register(words)
        size = self.view.size if self.view.address and not self.on_device else 0
        data = new_tuple(Memory, (REGIONS if dynamic else DATA, self.view.address, size, control))
        self.registrations[DATA] = transport.register(data)

    cpdef release(self):
        while self.registrations:
            self.registrations.popitem()[1].release()

    cpdef close(self, atomic_domain, devices):
        """Close the window's own instances of transports too, which may be None."""
        try:
            self.release()
        finally:
            if atomic_domain is not None:
                atomic_domain.close()
        if devices is not None:
            devices.close()
        if is_pinned(self.control_address):
            is_held = not leave_to_viewers(self.view.address)
            pinned.append((self.control_address, self.control, self.view if is_held else None))
        drop_unpinned()


cdef inline bint is_pinned(i64 control) noexcept:
    return load(<i64 *>(control + offset_of(&layout().pins))) != 0


cdef int drop_unpinned() except -1:
    """An entry is out of the list while it is looked at: dropping memory may run code that frees another window."""
    for _ in range(len(pinned)):
        if pinned and is_pinned((entry := pinned.pop(0))[0]):
            pinned.append(entry)
    return 0
