"""Offload with `osc_rdma.direct`: workers read the host's buffer, compute, and write back.

    mpiexec -n 4 python examples/offload.py

Rank 0 is the host. It sends two descriptors and then takes no part in the transfers: a callback tells it which rows
have come back. With a single rank, the host is its own worker.
"""

import queue

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from osc_rdma import direct

ROWS = 24
LENGTH = 16384


def signals() -> NDArray[np.float64]:
    return np.random.default_rng(0).standard_normal((ROWS, LENGTH))


def work(context: direct.Context, inputs: direct.Descriptor, outputs: direct.Descriptor, rows: range) -> None:
    signal = np.empty(LENGTH)
    for row in rows:
        context.get(inputs, signal, row * signal.nbytes)
        context.put_async(outputs, np.sort(signal), row * signal.nbytes)
    context.quiet()


def host(context: direct.Context, comm: MPI.Intracomm) -> NDArray[np.float64]:
    results = np.empty((ROWS, LENGTH))
    arrived: queue.SimpleQueue[int] = queue.SimpleQueue()

    def on_filled(rank: int, offset: int, nbytes: int) -> None:
        arrived.put(offset // nbytes)

    with context.expose(signals()) as inputs, context.expose(results, on_filled=on_filled) as outputs:
        for worker in range(1, comm.size):
            comm.send((inputs.descriptor, outputs.descriptor, range(worker - 1, ROWS, comm.size - 1)), worker)
        if comm.size == 1:
            work(context, inputs.descriptor, outputs.descriptor, range(ROWS))
        missing = set(range(ROWS))
        while missing:
            missing.remove(arrived.get())
    return results


def run(comm: MPI.Intracomm) -> NDArray[np.float64] | None:
    """Return the results on the host."""
    with direct.Context(comm) as context:
        if comm.rank == 0:
            return host(context, comm)
        work(context, *comm.recv(source=0))
        return None


def check(results: NDArray[np.float64] | None, comm: MPI.Intracomm) -> None:
    if comm.rank == 0:
        np.testing.assert_array_equal(results, np.sort(signals()))


def main() -> None:
    world = MPI.COMM_WORLD
    check(run(world), world)
    if world.rank == 0:
        print(f"offload: {ROWS} rows came back sorted and match NumPy")


if __name__ == "__main__":
    main()
