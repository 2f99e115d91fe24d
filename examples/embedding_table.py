"""An embedding table that all ranks train at once: each looks up a batch of rows, and adds its steps to them.

    mpiexec -n 4 python examples/embedding_table.py [numpy | torch | torch:cuda | cupy]

The argument chooses the memory. On the GPUs of one host, the lookup and the update are one launch each.
"""

import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import osc_rdma

ROWS, WIDTH, BATCH, STEPS, RATE = 1000, 16, 256, 20, 0.1


def batch_of(rank: int, step: int) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Some ids, with repeats, and the vectors that their rows should learn."""
    ids = np.random.default_rng([rank, step]).integers(ROWS, size=BATCH)
    return ids, np.sin(np.outer(ids, np.arange(WIDTH))).astype(np.float32)


def run(comm: MPI.Intracomm, asarray: Callable[[Any], Any]) -> NDArray[np.float32]:
    with osc_rdma.GlobalArray((ROWS, WIDTH), np.float32, comm, like=asarray([0])) as table:
        for step in range(STEPS):
            ids, targets = map(asarray, batch_of(comm.rank, step))
            rows = table[ids]
            table.sync()  # without these two, training is asynchronous, and its result varies
            table.accumulate(ids, RATE * (targets - rows))
            table.sync()
        return np.asarray(table)


def check(found: NDArray[np.float32], ranks: int) -> None:
    table = np.zeros((ROWS, WIDTH), np.float32)
    for step in range(STEPS):
        ids, targets = map(np.concatenate, zip(*(batch_of(rank, step) for rank in range(ranks)), strict=True))
        np.add.at(table, ids, RATE * (targets - table[ids]))
    np.testing.assert_allclose(found, table, atol=1e-5)


if __name__ == "__main__":
    world = MPI.COMM_WORLD
    library, _, device = (sys.argv[1] if len(sys.argv) > 1 else "numpy").partition(":")
    check(run(world, partial(import_module(library).asarray, **{"device": device} if device else {})), world.size)
    if world.rank == 0:
        print(f"embedding table: {STEPS} steps on {world.size} rank(s) match NumPy")
