"""What a window holds at one rank, from its creation to `Free`: taking it, telling peers of it, and giving it back."""

import atexit
import os

from cpython.ref cimport Py_INCREF

from osc_rdma._memory cimport segments
from osc_rdma._protocol.words cimport layout, offset_of
from osc_rdma._system.atomics cimport load
from osc_rdma._team.collectives cimport finish
from osc_rdma._window.epochs cimport Window
from osc_rdma._window.records cimport DEVICE, FAILED, PRIVATE, Record, read_records

from mpi4py import MPI

from osc_rdma._memory.segments import leave_to_viewers
from osc_rdma._memory.view import View
from osc_rdma._system.errors import Error
from osc_rdma._team import collectives
from osc_rdma._transports.cuda.arrays import DeviceBuffer
from osc_rdma._transports.messages.exposures import expose_memory, expose_regions, expose_words, withdraw

NOTHING = View(0, 0, None)
# Peers may use a window that this rank has dropped, so only `Free` ends it. Garbage collection starts no collective.
live = set()

cdef int CREATE = MPI.WIN_FLAVOR_CREATE, DYNAMIC = MPI.WIN_FLAVOR_DYNAMIC
cdef object IN_PLACE = MPI.IN_PLACE
cdef list pinned = []  # freed windows whose memory peers still view
cdef list abandoned = []  # windows whose creation was interrupted here, and may have succeeded elsewhere


cdef class Holdings:
    def __init__(self, team, int flavor):
        self.team, self.flavor, self.number = team, flavor, team.windows + 1
        self.memory, self.unit, self.views = NOTHING, 1, {}
        self.segments = set()
        team.retain()

    @property
    def on_device(self):
        return isinstance(self.memory.owner, DeviceBuffer)

    @property
    def host_size(self):
        """How much of the memory the transports of host memory may touch."""
        return self.memory.size if self.memory.address and not self.on_device else 0

    cpdef exchange(self, comm, failure):
        """Collective: expose the memory and share the records, unless there was a `failure`. Return any failure."""
        cdef bytearray table = bytearray(sizeof(Record) * <i64>self.team.size)
        cdef Record *record = <Record *><char *>table + <i64>self.team.rank
        try:
            if failure is None:
                describe(self, record)
        except Exception as error:
            failure = error
        if failure is not None:
            record.terms = FAILED
        record.lacks_comm = not self.team.comm
        request = comm.Iallgather(IN_PLACE, table)
        self.team.windows, self.announced = self.number, True
        finish(request, self.team)
        self.records = read_records(table)
        return failure

    def abandon(self, comm):
        """Leave a creation before `confirm`. Late peers may get the window, so what they reach must stay for good."""
        abandoned.append(self)
        if self.team.comm:
            Exchange(self.team, self.number, True).leave()
        else:
            collectives.leave(comm)

    def agree_to_free(self, Window window not None):
        """Collective: return when no rank uses the window any more; or raise on all, if one has an epoch open."""
        if self.freeing is None:
            try:
                window.check_free()
                self.views.clear()  # so that their owners see which ones the program still has
                if self.device_route is not None:
                    self.device_route.let_go_of_all()
            except MPI.Exception as error:
                self.complaint = error
            self.freeing = Exchange(self.team, self.number, self.complaint is not None)
        cdef int rank = self.freeing.wait()
        complaint, self.freeing, self.complaint = self.complaint, None, None
        if rank >= 0:
            cause = f"rank {rank} has an epoch open or an unfinished operation, or was interrupted making the window"
            raise complaint or Error(MPI.ERR_RMA_SYNC, cause)

    def free(self, Window window not None):
        with window.peers.counter_guard:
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
        if self.offered_file is not None:
            os.close(self.offered_file[0])
        self.team.release()
        if self.control is not None and is_pinned(self.control_address):
            is_held = not leave_to_viewers(self.memory.address)
            pinned.append((self.control_address, self.control, self.memory if is_held else None))
        drop_unpinned()


cdef int describe(Holdings self, Record *record) except -1:
    hints, memory = self.hints, self.memory
    record.size, record.unit, record.address = memory.size, self.unit, memory.address
    record.terms, record.apart, record.alignment = hints.digest + self.flavor, hints.apart, hints.alignment
    record.control = self.control_address
    if self.offered_file is not None:
        record.descriptor, record.inode = self.offered_file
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
    elif self.flavor == CREATE and record.size and not segments.holds(record.address, record.size):
        record.home = PRIVATE
    return 0


cdef inline bint is_pinned(i64 control) noexcept:
    return load(<i64 *>(control + offset_of(&layout().pins))) != 0


cpdef int drop_unpinned() except -1:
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
    Py_INCREF(abandoned)


os.register_at_fork(after_in_child=_close_in_child)
atexit.register(_outlive_interpreter)
