"""`share_array`. Each host reads the whole source, and its ranks divide that work."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from osc_rdma._data import sources
from osc_rdma._data.share.blocks import copy_on_write, host_block, team_of
from osc_rdma._memory.files import Mapping
from osc_rdma._system.package_lock import locked
from osc_rdma._team.agreement import agree


@locked
def share_array(source: Any, comm: MPI.Intracomm = MPI.COMM_WORLD) -> NDArray[Any]:
    """Collective: `share` a `.npy` file, or anything with `shape`, `dtype` and slices, with no other copy in memory."""
    with team_of(comm) as team, sources.opened(source, team.comm) as stored:
        order: Literal["C", "F"] = "F" if stored.is_fortran else "C"

        def read() -> None:
            array: Any = np.ndarray(stored.shape, stored.dtype, block.memory, order=order)
            for slab in stored.share(team.position, len(team.neighbours)):
                stored.read_into(slab, array[(*slab, ...)])

        with host_block(team, math.prod(stored.shape) * stored.dtype.itemsize, Mapping) as block:
            agree(team.comm, read)
            return np.ndarray(stored.shape, stored.dtype, copy_on_write(team, block), order=order)
