"""Transfers on native windows. windows.py says what a key holds."""

from __future__ import annotations

from mpi4py import MPI

from osc_rdma._datatypes.elements import Element
from osc_rdma._datatypes.runs import Runs
from osc_rdma._transports.interface import Accumulate, Transport
from osc_rdma._transports.mpi import datatypes
from osc_rdma._transports.mpi.atomics import NativeAtomics

CONTROL = 1  # the place of the control block's window
Begun = MPI.Request | None  # the request of a call that is tracked


class WindowSet(Transport):
    """The native windows beneath one of ours, and what their endpoints share. windows.py opens and closes them."""

    data: MPI.Win

    def __init__(self, transport: Transport) -> None:
        super().__init__(transport.team)
        self.name, self.priority, self.capabilities = transport.name, transport.priority, transport.capabilities
        self.swapped = MPI.UINT16_T if self.capabilities.narrow_swap else MPI.INT64_T
        self.windows: dict[int, MPI.Win] = {}
        self.types = datatypes.TypeCache()
        self.about_to_flush: set[NativeEndpoint] = set()


class NativeEndpoint(NativeAtomics):
    def __init__(self, native: WindowSet, rank: int) -> None:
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
        if key & 3 == CONTROL and not (is_put or tracked):  # `complete` is for data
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
