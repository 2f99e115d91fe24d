"""The memory that each owner holds."""

from __future__ import annotations

from typing import Any

import numpy as np
from mpi4py import MPI

from osc_rdma._core.domain import Domain
from osc_rdma._core.window_spec import default_spec
from osc_rdma._data.array.device_block import exposed
from osc_rdma._data.libraries import Library
from osc_rdma._diagnosis.domains import create_domain
from osc_rdma._memory import arrays, huge_pages
from osc_rdma._memory.view import View
from osc_rdma._team.agreement import agree


def allocate(size: int, comm: MPI.Intracomm, *, is_written: bool = True) -> Domain:
    """Collective: a domain of zeros. Large ones take huge pages at once, so that no first access takes many faults."""
    domain = create_domain(comm, default_spec(MPI.WIN_FLAVOR_ALLOCATE, size), is_written=is_written)
    if domain.peers.large:
        agree(comm, lambda: huge_pages.take(domain.memory.view.address, size))
    return domain


def allocate_with_gpus(size: int, comm: MPI.Intracomm, library: Library | None) -> tuple[Domain, Any]:
    """Collective: likewise, where some ranks' memory is on a GPU, and this rank's bytes. `library` is else None."""

    def take() -> tuple[View, Any]:
        if library:
            memory = library.assign(library.empty((size,), np.dtype(np.uint8)), 0)
            return exposed(memory), memory
        memory = arrays.zeros(size, np.uint8)
        return View(memory.ctypes.data, size, memory), memory

    view, memory = agree(comm, take)
    spec = default_spec(MPI.WIN_FLAVOR_CREATE, size)
    return create_domain(comm, spec if isinstance(spec, Exception) else spec._replace(memory=view)), memory
