"""`cuda`: device memory. Neighbours map it, and kernels work on it in place; its rank's agent serves all others.

Nothing here touches CUDA until a program passes a device array. Where it is ruled out, only the mapping is.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Collection

from mpi4py import MPI

from osc_rdma._memory.device import driver
from osc_rdma._team.agreement import gather_values
from osc_rdma._transports.cuda.device_window import DeviceWindow
from osc_rdma._transports.interface import Capabilities, Reach, Transport


class Cuda(Transport):
    name = "cuda"
    priority = 90
    capabilities = Capabilities(Reach.ANY, devices=True)

    def refusal(self) -> str | None:
        if importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings"):
            return None
        return "cuda-bindings is missing: install osc_rdma[cuda]"

    def set_up(self) -> str | None:
        """Windows need none, so only `--info` starts the driver by this."""
        reasons = gather_values(self.team.comm, _why_no_device()).by_first_rank()
        return next((f"on rank {rank}, {reason}" for rank, reason in reasons.items() if reason), None)

    def open(self, window: int, ruled_out: Collection[str]) -> Transport:
        return DeviceWindow(self, self.name not in ruled_out)


def _why_no_device() -> str:
    if not driver.exists():
        return "there is no CUDA driver"
    try:
        return "" if driver.devices() else "no GPU is visible"
    except MPI.Exception as error:
        return str(error)
