"""Train on random batches of a data set of which each rank holds one shard.

    mpiexec -n 4 python examples/training_loop.py

A sample is a sequence of any length and a label. Each rank fits a linear model to the sequences' means, and fetches its
next batch while it works on the current one. For PyTorch, see pytorch/train_on_pictures.py.
"""

from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import osc_rdma

TRUTH = np.linspace(-1, 1, 16)
BATCH = 128
STEPS = 100


def shard(rank: int) -> list[dict[str, Any]]:
    rng = np.random.default_rng(rank)
    sequences = [rng.standard_normal((length, len(TRUTH))) for length in rng.integers(1, 9, 500 + 200 * (rank % 4))]
    return [{"sequence": each, "label": each.mean(axis=0) @ TRUTH} for each in sequences]


def improved(weights: NDArray[np.float64], batch: dict[str, Any]) -> NDArray[np.float64]:
    steps, offsets = batch["sequence"]
    means = np.add.reduceat(steps, offsets[:-1]) / np.diff(offsets)[:, None]
    return weights - (means @ weights - batch["label"].values) @ means / BATCH


def train(store: osc_rdma.Store, seed: int) -> NDArray[np.float64]:
    rng, weights = np.random.default_rng(seed), np.zeros_like(TRUTH)
    coming = store.take_async(rng.integers(len(store), size=BATCH))
    for _ in range(STEPS):
        batch = coming.wait()
        coming = store.take_async(rng.integers(len(store), size=BATCH))
        weights = improved(weights, batch)
    return weights


if __name__ == "__main__":
    world = MPI.COMM_WORLD
    with osc_rdma.Store.from_local(shard(world.rank), world) as store:
        np.testing.assert_allclose(train(store, world.rank), TRUTH, rtol=0, atol=1e-9)
        np.testing.assert_array_equal(store[-1]["sequence"], shard(world.size - 1)[-1]["sequence"])
    if world.rank == 0:
        print(f"training loop: {STEPS} batches of {BATCH} among {len(store)} samples have found the true weights")
