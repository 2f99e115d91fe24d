"""`cuda`: device memory, by IPC between the ranks of a host, and staged through pinned host memory elsewhere.

Nothing here touches CUDA until a program passes a device array.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence

from osc_rdma._transports.base import Transport


class Cuda(Transport):
    """Stands for IPC in the selection. Where it is ruled out, device memory is still reached, by staging."""

    name = "cuda"
    priority = 90

    @classmethod
    def unreachable(cls, hosts: Sequence[str]) -> str | None:
        if importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings"):
            return None
        return "cuda-bindings is missing: install osc_rdma[cuda]"
