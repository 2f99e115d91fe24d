"""`cuda`: device memory, by IPC between the ranks of a host, and staged through pinned host memory elsewhere.

Nothing here touches CUDA until a program passes a device array. Where it is ruled out, staging still works.
"""

from __future__ import annotations

import importlib.util
import threading
from collections.abc import Collection
from typing import Any

from mpi4py import MPI

from osc_rdma._system.errors import Error
from osc_rdma._team.rpc import Rpc
from osc_rdma._team.team import Team
from osc_rdma._transports.cuda.device_window import DeviceWindow
from osc_rdma._transports.interface import Capabilities, Reach, Transport


class Cuda(Transport):
    """The agent can't call the driver, so a Python thread answers peers, while any window of the team uses a device."""

    name = "cuda"
    priority = 90
    capabilities = Capabilities(Reach.ANY, devices=True)

    def __init__(self, team: Team) -> None:
        super().__init__(team)
        self._windows: dict[int, DeviceWindow] = {}
        self._rpc: Rpc | None = None
        self._lock = threading.RLock()

    def refusal(self) -> str | None:
        if importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings"):
            return None
        return "cuda-bindings is missing: install osc_rdma[cuda]"

    def open(self, window: int, ruled_out: Collection[str]) -> Transport:
        if self.team.size > 1 and not self.team.threaded:
            raise Error(MPI.ERR_UNSUPPORTED_OPERATION, "windows on device memory need MPI.THREAD_MULTIPLE")
        with self._lock:
            rpc = self._rpc = self._rpc or Rpc(self.team, self.team.comm, self._answer)
            opened = DeviceWindow(self, rpc, window, self.name not in ruled_out, lambda: self._leave(window))
            self._windows[window] = opened
            if self.team.size > 1:
                rpc.listen()
        return opened

    def _leave(self, window: int) -> None:
        with self._lock:
            del self._windows[window]
            if self._rpc and not self._windows:
                self._rpc.stop()
                self._rpc = None

    def _answer(self, rank: int, window: int, *question: Any) -> object:
        if not (opened := self._windows.get(window)):
            raise Error(MPI.ERR_RMA_RANGE, "the target exposes no device memory in this window")
        return opened.answer(rank, *question)
