"""Train on random batches of a data set of which each rank holds one shard.

    mpiexec -n 4 python examples/batch_sampling.py

Each rank fits a linear model by stochastic gradient descent, and fetches its next batch while it works on the current
one. The shards differ in size, and no rank has to answer another's requests.
"""

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import osc_rdma

FEATURES = 255
BATCH = 256
STEPS = 100


def shard(rank: int) -> NDArray[np.float32]:
    """Each row holds the features of a sample, and then its label."""
    features = np.random.default_rng(rank).standard_normal((2000 + 500 * (rank % 4), FEATURES), np.float32)
    return np.column_stack([features, features @ np.linspace(-1, 1, FEATURES, dtype=np.float32)])


def batches(samples: int, rank: int) -> NDArray[np.int64]:
    return np.random.default_rng([1, rank]).integers(samples, size=(STEPS, BATCH))


def improved(weights: NDArray[np.float64], batch: NDArray[np.float32]) -> NDArray[np.float64]:
    features, labels = batch[:, :-1], batch[:, -1]
    return weights - 0.3 / len(batch) * ((features @ weights - labels) @ features)


def run(comm: MPI.Intracomm) -> NDArray[np.float64]:
    weights = np.zeros(FEATURES)
    with osc_rdma.GlobalArray.from_local(shard(comm.rank), comm) as data:
        first, *others = batches(len(data), comm.rank)
        batch = data[first]
        for index in others:
            coming = data.take_async(index)
            weights = improved(weights, batch)
            batch = coming.wait()
    return improved(weights, batch)


def check(weights: NDArray[np.float64], comm: MPI.Intracomm) -> None:
    data, expected = np.concatenate([shard(rank) for rank in range(comm.size)]), np.zeros(FEATURES)
    for index in batches(len(data), comm.rank):
        expected = improved(expected, data[index])
    np.testing.assert_allclose(weights, expected, rtol=0, atol=1e-12)


def main() -> None:
    world = MPI.COMM_WORLD
    weights = run(world)
    check(weights, world)
    error = world.allreduce(abs(weights - np.linspace(-1, 1, FEATURES)).max(), MPI.MAX)
    if world.rank == 0:
        print(f"after {STEPS} batches of {BATCH} samples, no weight is off by more than {error:.1e}")
        print("batch sampling: the weights match NumPy's on the whole data set")


if __name__ == "__main__":
    main()
