"""A byte mover on native windows, each in one long `Lock_all` epoch.

A key is the base address of a fixed exposure, times four, plus its role; or zero, for a region of a dynamic window.
"""

from __future__ import annotations

import mmap
import threading
from collections.abc import Iterable

from mpi4py import MPI

from osc_rdma._datatypes.runs import Runs
from osc_rdma._memory import segments
from osc_rdma._memory.registration import Range, Registrations
from osc_rdma._memory.table import RegionTable
from osc_rdma._system.errors import Error
from osc_rdma._team.team import Team
from osc_rdma._transports.carrier import CONTROL, DATA
from osc_rdma._transports.mpi import Mpi, NativeWin, datatypes, has_rdma_device
from osc_rdma._transports.mpi.atomics import NativeAtomics

_REGIONS = 0


def _widen(address: int, size: int) -> Range:
    """An MPI holds few regions, so all shareable memory goes by its segment. Other ranges stay exact, and disjoint."""
    return segments.segment_of(address, size) or (address, size)


class NativeCarrier(NativeAtomics):
    """A `Carrier` on mpi4py's one-sided primitives."""

    name = Mpi.name
    _dynamic = NativeWin

    def __init__(self, team: Team) -> None:
        self._team = team
        self._windows: dict[int, MPI.Win] = {}
        super().__init__(self._windows)
        self._attached: dict[int, MPI.buffer] = {}
        self._ranges = RegionTable()
        self._types = datatypes.TypeCache()
        self.registrations = Registrations(self._attach, self._detach, _widen, threading.RLock(), keyed=False)

    def expose(self, role: int, address: int, size: int) -> int:
        self._close([role] if role in self._windows else [])
        # MPICH 4.0 on UCX counts displacements from the base rounded down, so it gets one that is round already.
        base = address - address % mmap.PAGESIZE if size else 0
        memory = MPI.buffer.fromaddress(base, size and address + size - base)
        self._open(role, NativeWin.Create(memory, 1, comm=self._team.comm))
        return 4 * base + role

    def open_regions(self) -> None:
        self._open(_REGIONS, self._dynamic.Create_dynamic(comm=self._team.comm))

    def put(self, rank: int, source: memoryview, address: int, key: int, runs: Runs | None) -> None:
        if runs is None:
            self._windows[key & 3].Put(source, rank, address - (key >> 2))
        else:
            basic, datatype = self._types.describe(runs)
            self._windows[key & 3].Put((source, basic), rank, (address - (key >> 2), 1, datatype))

    def get(self, rank: int, result: memoryview, address: int, key: int, runs: Runs | None) -> None:
        if runs is None:
            self._windows[key & 3].Get(result, rank, address - (key >> 2))
            if key & 3 == CONTROL:  # `flush` is for data
                self._windows[CONTROL].Flush_local(rank)
        else:
            basic, datatype = self._types.describe(runs)
            self._windows[key & 3].Get((result, basic), rank, (address - (key >> 2), 1, datatype))

    def accumulate(self, rank: int, action: datatypes.Accumulate, address: int, key: int, runs: Runs | None) -> None:
        """Hand an accumulate to the MPI beneath."""
        action.run(self._data, rank, address - (key >> 2), runs, self._types, lambda: self.flush(rank, True))

    def flush(self, rank: int, local: bool) -> None:
        if local:
            self._data.Flush_local(rank)
        else:
            self._data.Flush(rank)

    def close(self) -> None:
        self.registrations.clear()
        self._close(sorted(self._windows))
        self._types.clear()

    def _window_of(self, key: int) -> MPI.Win:
        return self._windows[key & 3]

    def _open(self, role: int, window: MPI.Win) -> None:
        window.Set_errhandler(MPI.ERRORS_RETURN)
        window.Lock_all(MPI.MODE_NOCHECK)
        self._windows[role] = window
        self._team.native_windows += 1
        if role in (DATA, _REGIONS):
            self._data = window
        if window.model != MPI.WIN_UNIFIED:  # a rank's own loads would not see what peers have written
            raise Error(MPI.ERR_UNSUPPORTED_OPERATION, "the MPI beneath does not have the unified memory model")

    def _close(self, roles: Iterable[int]) -> None:
        for role in roles:
            window = self._windows.pop(role)
            self._team.native_windows -= 1
            window.Unlock_all()
            window.Free()

    def _attach(self, address: int, size: int) -> int:
        if not self._ranges.add(address, size):
            raise Error(MPI.ERR_RMA_ATTACH, "the MPI beneath cannot hold regions that overlap")
        memory = MPI.buffer.fromaddress(address, size)
        try:
            self._windows[_REGIONS].Attach(memory)
        except MPI.Exception:
            self._ranges.discard(address)
            raise
        self._attached[address] = memory
        if has_rdma_device():
            segments.keep_pages(address, 1)
        return address

    def _detach(self, address: int) -> None:
        self._ranges.discard(address)
        self._windows[_REGIONS].Detach(self._attached.pop(address))
        if has_rdma_device():
            segments.keep_pages(address, -1)
