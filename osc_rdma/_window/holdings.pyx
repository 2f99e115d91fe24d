"""What a window holds at one rank, from its creation to `Free`: taking it, telling peers of it, and giving it back."""

import atexit
import os

from cpython.ref cimport Py_INCREF
from libc.string cimport memset

from osc_rdma._memory cimport segments
from osc_rdma._protocol.words cimport layout, offset_of
from osc_rdma._system.atomics cimport load
from osc_rdma._window.epochs cimport Window
from osc_rdma._window.records cimport DEVICE, FAILED, OWN, PRIVATE, Record, share

from mpi4py import MPI

from osc_rdma._memory import capacity
from osc_rdma._memory.heap import Allocation
from osc_rdma._memory.view import View
from osc_rdma._system.errors import Error
from osc_rdma._transports.cuda.arrays import DeviceBuffer
from osc_rdma._transports.messages.exposures import expose_memory, expose_regions, expose_words, withdraw

NOTHING = View(0, 0, None)
# Peers may use a window that this rank has dropped, so only `Free` ends it. Garbage collection starts no collective.
live = set()

cdef int DYNAMIC = MPI.WIN_FLAVOR_DYNAMIC
cdef i64 LARGE = capacity.LARGE
cdef list pinned = []  # freed windows whose memory peers still view


cdef class Holdings:
    def __init__(self, team, int flavor):
        self.team, self.flavor, self.number, self.memory, self.unit = team, flavor, team.retain(), NOTHING, 1

    @property
    def on_device(self):
        return isinstance(self.memory.owner, DeviceBuffer)

    @property
    def host_size(self):
        """How much of the memory the transports of host memory may touch."""
        return self.memory.size if self.memory.address and not self.on_device else 0

    cpdef allocate(self, i64 size):
        """The window's memory begins the new block. A large one gets its pages once all ranks know that it fits."""
        self.block = Allocation(size, self.hints.alignment)
        self.memory = View(self.block.address, self.memory.size, self.block.reserve() if size < LARGE else self.block)

    cpdef exchange(self, comm, failure, int home=OWN, i64 home_shift=0):
        """Collective: expose the memory and share the records, unless there was a `failure`. Return any failure."""
        cdef Record record
        memset(&record, 0, sizeof(record))
        try:
            if failure is None:
                describe(self, &record, home, home_shift)
        except Exception as error:
            failure = error
        if failure is not None:
            record.terms = FAILED
        self.records = share(self.team, comm, &record)
        return failure

    def agree_to_free(self, Window window not None):
        """Collective: return when no rank uses the window any more; or raise on all, if one has an epoch open."""
        if self.freeing is None:
            try:
                window.check_free()
                if self.device_route is not None:
                    self.device_route.let_go_of_all()
            except MPI.Exception as error:
                self.complaint = error
            self.freeing = Agreement(self.team, self.number, self.complaint is not None)
        cdef int rank = self.freeing.wait()
        complaint, self.freeing, self.complaint = self.complaint, None, None
        if rank >= 0:
            raise complaint or Error(MPI.ERR_RMA_SYNC, f"rank {rank} has an epoch open, or an unfinished operation")

    def free(self, Window window not None):
        self.release()
        window.discard()
        live.discard(window)

    cdef int conceal(self) except -1:
        if self.control_key:
            withdraw(self.control_key)
            withdraw(self.data_key)
        self.control_key = self.data_key = 0
        return 0

    cpdef release(self):
        self.conceal()
        if self.counter_key:
            withdraw(self.counter_key)
        if self.carrier is not None:
            self.carrier.close()
        if self.device_route is not None:
            self.device_route.close()
        self.team.release()
        if self.control is not None and is_pinned(self.control_address):
            pinned.append((self.control_address, self.control, self.memory))
        if pinned:
            drop_unpinned()


cdef int describe(Holdings self, Record *record, int home, i64 home_shift) except -1:
    hints, memory = self.hints, self.memory
    record.size, record.unit, record.address = memory.size, self.unit, memory.address
    record.terms, record.apart, record.alignment = hints.digest + self.flavor, hints.apart, hints.alignment
    record.home, record.home_shift, record.control = home, home_shift, self.control_address
    self.conceal()
    self.control_key = expose_words(record.control, self.control.size, True)
    if self.flavor == DYNAMIC:
        self.data_key = expose_regions(record.control)
    else:
        self.data_key = expose_memory(record.address, self.host_size, record.control)
    record.control_key, record.key = self.control_key, self.data_key
    if self.on_device:
        self.devices().expose(record.address, record.size)
        record.home = DEVICE
    elif home == OWN and record.size and not segments.holds(record.address, record.size):
        record.home = PRIVATE
    return 0


cdef inline bint is_pinned(i64 control) noexcept:
    return load(<i64 *>(control + offset_of(&layout().pins))) != 0


cdef int drop_unpinned() except -1:
    """An entry is out of the list while it is looked at: dropping memory may run code that frees another window."""
    for _ in range(len(pinned)):
        if pinned and is_pinned((entry := pinned.pop(0))[0]):
            pinned.append(entry)
    return 0


def _close_in_child():
    for window in live:
        window.closed = "a forked child cannot use its parent's window"


def _outlive_interpreter():
    """Peers may go on using our memory until MPI is finalised, which is after the interpreter has freed its objects."""
    Py_INCREF(live)
    Py_INCREF(pinned)


os.register_at_fork(after_in_child=_close_in_child)
atexit.register(_outlive_interpreter)
