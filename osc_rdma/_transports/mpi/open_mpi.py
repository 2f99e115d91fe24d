"""The `mpi` transport on Open MPI, whose native windows have faults to steer around."""

from __future__ import annotations

import dataclasses
import os
import threading
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from osc_rdma._datatypes.runs import Runs, split
from osc_rdma._system import rdma_devices
from osc_rdma._system.errors import Error
from osc_rdma._system.native import OPERATIONS, NativeWin
from osc_rdma._transports.endpoint import Endpoint
from osc_rdma._transports.interface import Registration, Transport
from osc_rdma._transports.mpi.windows import NativeEndpoint, NativeWindows

_MOST_REGIONS = "OMPI_MCA_osc_rdma_max_attach"
_TRIES = 200
_BUFFERS = 384  # for a process's own requests and its replies to all neighbours; the others are left to the program
_ONE_PACKET = 512  # bytes that fit beside the headers of `rxd` in 1,024, which is RoCE's packet on plain Ethernet
_OWN_PROVIDERS = ("cxi", "efa", "hfi")  # drivers of cards that libfabric does not drive through verbs


def is_beneath() -> bool:
    return MPI.get_vendor()[0] == "Open MPI"


def may_use_rxd() -> bool:
    """Whether Open MPI's `rdma` component may run on libfabric's `rxd`, as it does over verbs. It doesn't tell.

    `rxd` reuses its record of a transfer for a later atomic, without resetting the count of packets. After a put or a
    get of several packets, the atomic then waits for ever for more of its reply. So no transfer may exceed one packet.
    """
    providers = os.environ.get("FI_PROVIDER", "")
    if "rxd" in providers:
        return not providers.startswith("^")
    return any(not rdma_devices.driver(device).startswith(_OWN_PROVIDERS) for device in rdma_devices.usable())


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

    def __init__(self, transport: Transport, may_use_rxd: bool) -> None:
        super().__init__(transport)
        self._may_use_rxd = may_use_rxd
        self._component = ""  # of Open MPI, which serves these windows

    def endpoint(self, rank: int) -> Endpoint:
        team = self.team
        if team.spans_hosts and rank != team.rank and team.is_near(rank) and self._component != "ucx":
            return _PacedEndpoint(self, rank)
        return super().endpoint(rank)

    def _open(self, place: int, window: MPI.Win) -> None:
        super()._open(place, window)
        self._component = window.Get_name().partition(" ")[0]  # as in "rdma window 3"
        if self._may_use_rxd and self._component == "rdma":
            # Its own accumulates would make puts and gets of any size.
            self.capabilities = dataclasses.replace(
                self.capabilities, strides=False, max_fragment=_ONE_PACKET, accumulates=False
            )

    def _attach(self, address: int, size: int) -> Registration:
        """Open MPI keeps a lock after it refuses a region, so its limit must be respected and never probed."""
        limit = 48 if MPI.get_vendor()[1] >= (5,) else 32  # of the `ucx` component; no variable changes that
        advice = "attach shareable memory (osc_rdma.empty), which counts by the segment"
        if self._component != "ucx":
            limit, advice = int(os.environ.get(_MOST_REGIONS, 64)), f"raise {_MOST_REGIONS}, or {advice}"
        if len(self._regions.live) >= limit:
            raise Error(MPI.ERR_RMA_ATTACH, f"the MPI beneath holds {limit} regions a window: {advice}")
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
    """To a neighbour, in a window that has other hosts too.

    Unless Open MPI uses an RDMA device, which it may not even if one is usable, each block takes one of the 512 buffers
    of its `sm` component at the origin, and its reply one at the target. A process that has none left loses its next
    atomic, and hangs. So the blocks in flight to neighbours are bounded, over all windows of the process.
    """

    def _move(self, is_put: bool, local: memoryview, address: int, key: int, runs: Runs | None, tracked: bool) -> None:
        most, window = max(_BUFFERS // len(self._native.team.neighbours), 1), self._windows[key & 3]
        pieces = [(None, 0, 1, slice(None))] if runs is None else split(runs, most)
        with _in_flight.lock:
            for part, offset, blocks, packed in pieces:
                _in_flight.add(window, self.rank, blocks, most)
                super()._move(is_put, local[packed], address + offset, key, part, False)
