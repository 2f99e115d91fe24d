"""The native windows beneath one of ours, each in one long `Lock_all` epoch, and the transfers on them.

A key is the base address of a native window, times four, plus its place in `windows`. For regions both are zero.
"""

from __future__ import annotations

import functools
import mmap
import threading

from mpi4py import MPI

from osc_rdma._datatypes.elements import Element
from osc_rdma._datatypes.runs import Runs
from osc_rdma._memory import segments
from osc_rdma._memory.region_table import RegionTable
from osc_rdma._system import rdma_devices
from osc_rdma._system.errors import Error
from osc_rdma._transports.endpoint import Endpoint
from osc_rdma._transports.interface import UNREGISTERED, Accumulate, Memory, Registration, Role, Transport
from osc_rdma._transports.mpi import datatypes
from osc_rdma._transports.mpi.atomics import NativeAtomics
from osc_rdma._transports.mpi.serial import SerialWin
from osc_rdma._transports.registrations import Registrations

_PLACES = {Role.REGIONS: 0, Role.CONTROL: 1, Role.DATA: 2, Role.COUNTERS: 3}
_REGIONS, _CONTROL = _PLACES[Role.REGIONS], _PLACES[Role.CONTROL]
Begun = MPI.Request | None  # the request of a call that is tracked


class NativeWindows(Transport):
    window_class: type[MPI.Win] = SerialWin
    dynamic_class: type[MPI.Win] = SerialWin
    data: MPI.Win

    def __init__(self, transport: Transport) -> None:
        super().__init__(transport.team)
        self.name, self.priority, self.capabilities = transport.name, transport.priority, transport.capabilities
        self.swapped = MPI.UINT16_T if self.capabilities.narrow_swap else MPI.INT64_T
        self.windows: dict[int, MPI.Win] = {}
        self.types = datatypes.TypeCache()
        self.about_to_flush: set[NativeEndpoint] = set()
        self._ranges = RegionTable()
        self._regions = Registrations(self._attach, threading.RLock())

    def register(self, memory: Memory) -> Registration:
        if memory.role is Role.REGION:
            # An MPI holds few regions, so shareable memory goes by its segment. Other ranges stay exact, and disjoint.
            extent = memory.address, memory.size
            return self._regions.acquire(segments.segment_of(*extent) or extent)
        place = _PLACES[memory.role]
        if memory.role is Role.REGIONS:
            self._open(place, self.dynamic_class.Create_dynamic(comm=self.team.comm))
            return UNREGISTERED
        # MPICH 4.0 on UCX counts displacements from the base rounded down, so it gets one that is round already.
        base = memory.address - memory.address % mmap.PAGESIZE if memory.size else 0
        buffer = MPI.buffer.fromaddress(base, memory.size and memory.address + memory.size - base)
        self._open(place, self.window_class.Create(buffer, 1, comm=self.team.comm))
        # Freeing is collective, and a creation may fail with the ranks' registrations in different states. So only
        # counters go before `close`, which ends all in one order.
        release = functools.partial(self._close, place) if memory.role is Role.COUNTERS else UNREGISTERED.release
        return Registration(4 * base + place, release)

    def endpoint(self, rank: int) -> Endpoint:
        return (OwnEndpoint if rank == self.team.rank else NativeEndpoint)(self, rank)

    def close(self) -> None:
        self._regions.clear()
        for place in sorted(self.windows):
            self._close(place)
        self.types.clear()
        self.about_to_flush.clear()

    def _open(self, place: int, window: MPI.Win) -> None:
        window.Set_errhandler(MPI.ERRORS_RETURN)
        window.Lock_all(MPI.MODE_NOCHECK)
        self.windows[place] = window
        self.team.native_windows += 1
        if place in (_PLACES[Role.DATA], _REGIONS):
            self.data = window
        if window.model != MPI.WIN_UNIFIED:  # a rank's own loads would not see what peers have written
            raise Error(MPI.ERR_UNSUPPORTED_OPERATION, "the MPI beneath does not have the unified memory model")

    def _close(self, place: int) -> None:
        window = self.windows.pop(place)
        self.team.native_windows -= 1
        window.Unlock_all()
        window.Free()

    def _attach(self, address: int, size: int) -> Registration:
        if not self._ranges.add(address, size):
            raise Error(MPI.ERR_RMA_ATTACH, "the MPI beneath cannot hold regions that overlap")
        memory = MPI.buffer.fromaddress(address, size)
        try:
            self.windows[_REGIONS].Attach(memory)
        except MPI.Exception:
            self._ranges.discard(address)
            raise
        # Not only with a usable one: the MPI may have another way to a card, and discarded pages would lose data.
        if rdma_devices.any_listed():
            segments.keep_pages(address, 1)
        return Registration(0, functools.partial(self._detach, memory))

    def _detach(self, memory: MPI.buffer) -> None:
        self._ranges.discard(memory.address)
        self.windows[_REGIONS].Detach(memory)
        if rdma_devices.any_listed():
            segments.keep_pages(memory.address, -1)


class NativeEndpoint(NativeAtomics):
    def __init__(self, native: NativeWindows, rank: int) -> None:
        super().__init__(native, rank)
        self._native, self._windows, self._types = native, native.windows, native.types
        self._begun = self._flushed = 0

    def write(self, source: memoryview, address: int, key: int, runs: Runs | None, tracked: bool) -> Begun:
        return self._move(True, source, address, key, runs, tracked)

    def read(self, result: memoryview, address: int, key: int, runs: Runs | None, tracked: bool) -> Begun:
        return self._move(False, result, address, key, runs, tracked)

    def takes(self, element: Element) -> bool:
        return datatypes.can_accumulate(element)

    def combine(self, action: Accumulate, address: int, key: int, runs: Runs | None, tracked: bool) -> Begun:
        try:
            window, at = self._native.data, address - (key >> 2)
            return datatypes.accumulate(action, window, self.rank, at, runs, self._types, tracked)
        finally:
            self._begun += 1

    def expect_flush(self) -> None:
        self._native.about_to_flush.add(self)

    def complete(self, local: bool) -> None:
        """Where several targets are about to be flushed, one call does it for all, so that they overlap."""
        native = self._native
        flushed, native.about_to_flush = native.about_to_flush, set()
        if self._flushed == self._begun:
            native.about_to_flush = flushed - {self}
        elif local:
            native.data.Flush_local(self.rank)
        else:
            counts = {each: each._begun for each in (flushed if self in flushed else {self})}
            native.data.Flush_all() if len(counts) > 1 else native.data.Flush(self.rank)
            for each, count in counts.items():
                each._flushed = count

    def _move(self, is_put: bool, local: memoryview, address: int, key: int, runs: Runs | None, tracked: bool) -> Begun:
        window, at = self._windows[key & 3], address - (key >> 2)
        move = (window.Rput if tracked else window.Put) if is_put else (window.Rget if tracked else window.Get)
        try:
            if runs is None:
                request = move(local, self.rank, at)
            else:
                basic, datatype = self._types.describe(runs)
                request = move((local, basic), self.rank, (at, 1, datatype))
        finally:
            self._begun += 1  # afterwards: another thread's flush must not count what it has not covered
        if key & 3 == _CONTROL and not (is_put or tracked):  # `complete` is for data
            window.Flush_local(self.rank)
        return request


class OwnEndpoint(NativeEndpoint):
    """To this rank itself, where an MPI may abort the job if a transfer's two sides overlap."""

    def _move(self, is_put: bool, local: memoryview, address: int, key: int, runs: Runs | None, tracked: bool) -> Begun:
        start = MPI.Get_address(local)
        if start + len(local) <= address or (runs is None and start >= address + len(local)):
            return super()._move(is_put, local, address, key, runs, tracked)
        super()._move(is_put, copy := memoryview(bytearray(local)), address, key, runs, False)
        self._windows[key & 3].Flush_local(self.rank)
        if not is_put:
            local[:] = copy
        return None
