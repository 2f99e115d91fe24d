"""Look values up in a table of which each host has one copy, and count the hits in one array for each host.

    mpiexec -n 4 python examples/shared_table.py

Only rank 0 makes the table. Nothing has to be freed.
"""

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import osc_rdma


def make_table() -> dict[str, NDArray[np.float64]]:
    energies = np.linspace(0, 10, 1_000_001)
    return {"energies": energies, "sections": np.exp(-energies)}


if __name__ == "__main__":
    world = MPI.COMM_WORLD
    table = osc_rdma.share(make_table() if world.rank == 0 else None, world)

    asked = np.random.default_rng(world.rank).uniform(0, 10, 10_000)
    found = np.interp(asked, table["energies"], table["sections"])
    np.testing.assert_allclose(found, np.exp(-asked), rtol=1e-9)

    # Each rank writes its own element, and sees those of its host's other ranks.
    hits = osc_rdma.shared_zeros(world.size, np.int64, world)
    hits[world.rank] = len(found)
    world.Barrier()
    host = world.Split_type(MPI.COMM_TYPE_SHARED)
    assert hits.sum() == host.size * len(found)
    if world.rank == 0:
        print(f"shared table: {host.size} rank(s) of this host have made {hits.sum()} look-ups in one copy")
