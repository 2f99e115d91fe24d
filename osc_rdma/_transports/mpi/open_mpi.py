"""The `mpi` transport on Open MPI, whose native windows have faults to steer around."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from osc_rdma._datatypes.runs import Runs, split
from osc_rdma._system.errors import Error
from osc_rdma._system.native import OPERATIONS, NativeWin
from osc_rdma._transports.endpoint import Endpoint
from osc_rdma._transports.interface import Registration
from osc_rdma._transports.mpi.endpoints import NativeEndpoint
from osc_rdma._transports.mpi.windows import NativeWindows, has_rdma_device

_MOST_REGIONS = "OMPI_MCA_osc_rdma_max_attach"
_TRIES = 200
_BUFFERS = 384  # for a process's own requests and its replies to all neighbours; the others are left to the program
_Move = Callable[[memoryview, int, int, Runs | None, bool], object]


def is_beneath() -> bool:
    return MPI.get_vendor()[0] == "Open MPI"


def _insisting(operation: Callable[..., Any]) -> Callable[..., Any]:
    """An origin counts the target's regions before it locks their table, and so misses the last if one is attached in
    between. It then refuses the operation before any byte has moved.
    """

    def insist(*arguments: Any) -> Any:
        for _ in range(_TRIES - 1):
            try:
                return operation(*arguments)
            except MPI.Exception as error:
                if error.Get_error_class() != MPI.ERR_RMA_RANGE:
                    raise
        return operation(*arguments)

    return insist


class Windows(NativeWindows):
    window_class = NativeWin
    dynamic_class = type("Dynamic", (NativeWin,), {name: _insisting(getattr(NativeWin, name)) for name in OPERATIONS})

    def endpoint(self, rank: int, beside: Endpoint | None = None) -> Endpoint:
        team = self.team
        if team.spans_hosts and rank != team.rank and team.is_near(rank) and not has_rdma_device():
            return _PacedEndpoint(self, rank)
        return super().endpoint(rank)

    def _attach(self, address: int, size: int) -> Registration:
        """Open MPI keeps a lock after it refuses a region, so its limit must be respected and never probed."""
        limit = int(os.environ.get(_MOST_REGIONS, 48 if has_rdma_device() else 64))
        if len(self._regions) >= limit:
            raise Error(
                MPI.ERR_RMA_ATTACH,
                f"the MPI beneath holds {limit} regions a window: raise {_MOST_REGIONS}, "
                "or attach shareable memory (osc_rdma.empty), which counts by the segment",
            )
        return super()._attach(address, size)

    def _close(self, place: int) -> None:
        with _in_flight.lock:
            _in_flight.drain()
        super()._close(place)


class _InFlight:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._blocks = 0
        self._targets: dict[tuple[int, int], MPI.Win] = {}

    def add(self, window: MPI.Win, rank: int, blocks: int, most: int) -> None:
        if self._blocks + blocks > most:
            self.drain()
        self._blocks += blocks
        self._targets[id(window), rank] = window

    def drain(self) -> None:
        for (_, rank), window in self._targets.items():
            window.Flush(rank)
        self._blocks = 0
        self._targets.clear()


_in_flight = _InFlight()


class _PacedEndpoint(NativeEndpoint):
    """To a neighbour, in a window that has other hosts too and no RDMA device.

    There each block takes one of the 512 buffers of Open MPI's `sm` component at the origin, and its reply one at the
    target. A process that has none left loses its next atomic, and hangs. So the blocks in flight to neighbours are
    bounded, over all windows of the process.
    """

    def write(self, source: memoryview, address: int, key: int, runs: Runs | None, tracked: bool) -> None:
        self._pace(super().write, source, address, key, runs)

    def read(self, result: memoryview, address: int, key: int, runs: Runs | None, tracked: bool) -> None:
        self._pace(super().read, result, address, key, runs)

    def _pace(self, move: _Move, local: memoryview, address: int, key: int, runs: Runs | None) -> None:
        most, window = max(_BUFFERS // len(self._native.team.neighbours), 1), self._windows[key & 3]
        with _in_flight.lock:
            if runs is None:
                _in_flight.add(window, self.rank, 1, most)
                move(local, address, key, None, False)
                return
            for piece in split(runs, most):
                _in_flight.add(window, self.rank, piece.blocks, most)
                move(local[piece.packed], address + piece.offset, key, piece.runs, False)
