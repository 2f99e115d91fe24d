"""The versions, hardware and settings that a set of figures belongs to."""

import os
import platform
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import mpi4py
import numpy as np
from mpi4py import MPI

import osc_rdma


def processor() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def describe(comm: MPI.Intracomm) -> dict[str, Any]:
    """Collective. The hardware is that of the calling rank's host."""
    vendor, version = MPI.get_vendor()
    return {
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "osc_rdma": osc_rdma.__version__,
        "mpi": f"{vendor} {'.'.join(map(str, version))}",
        "mpi4py": mpi4py.__version__,
        "numpy": np.__version__,
        "python": platform.python_version(),
        "system": platform.platform(),
        "processor": processor(),
        "cores": os.cpu_count(),
        "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "ranks": comm.size,
        "hosts": len(set(comm.allgather(MPI.Get_processor_name()))),
        "processors_of_a_rank": len(os.sched_getaffinity(0)),
        "thread_safe": MPI.Query_thread() == MPI.THREAD_MULTIPLE,
        "launcher": issubclass(MPI.Win, osc_rdma.Win),
        "settings": {name: value for name, value in os.environ.items() if name.startswith("OSC_RDMA_")},
    }
