"""Percentiles of operations that come at a steady pace while the target computes, and what they cost the target.

A native window that needs its target to call MPI finishes one operation, when the computing ends.
"""

import time

import numpy as np
from mpi4py import MPI

from .. import operations
from ..harness import Batch, Bench
from ..results import Case
from ..windows import from_origin

SECONDS = 0.02
ROUNDS = 15  # of computing alone and beside the operations, in turns
HEAD_START = 0.001  # lets the target leave MPI before the first operation
PERCENTILES = (50, 99, 99.9)


def compute() -> int:
    """Return how much was done."""
    steps, end = 0, time.perf_counter() + SECONDS
    while time.perf_counter() < end:
        steps += 1
    return steps


def spin_until(moment: float) -> None:
    while time.perf_counter() < moment:
        pass


def operate(batch: Batch, gap: float) -> list[float]:
    """Return the seconds of each operation."""
    seconds, end = [], time.perf_counter() + SECONDS
    spin_until(time.perf_counter() + HEAD_START)
    while (began := time.perf_counter()) < end or not seconds:
        batch(1)
        seconds.append(time.perf_counter() - began)
        spin_until(began + seconds[-1] + gap)
    return seconds


def measure(comm: MPI.Intracomm, batch: Batch, gap: float) -> list[float]:
    """Collective: the percentiles in microseconds, and the percentage of its speed that the target loses."""
    seconds, shares = [], []
    batch(100)  # connects
    for _ in range(ROUNDS):
        comm.Barrier()
        alone = compute()
        comm.Barrier()
        if comm.rank == 0:
            seconds += operate(batch, gap)
        else:
            shares.append(compute() / alone)
    seconds, shares = comm.bcast(seconds), comm.bcast(shares, comm.size - 1)
    return [*(1e6 * np.percentile(seconds, PERCENTILES)).tolist(), max(100 * (1 - float(np.median(shares))), 0)]


def run(bench: Bench) -> None:
    for operation in bench.choose(full=[operations.put, operations.fetch_add], quick=[operations.put]):
        for gap in bench.choose(full=[0, 10, 40, 200], quick=[40]):
            figures = {}
            for name, window_class in bench.windows.items():
                with from_origin(bench.comm, "create", operation)(window_class) as batch:
                    figures[name] = measure(bench.comm, batch, gap * 1e-6)
            group = f"{operation.__name__} on Create, {gap} µs apart"
            cases = [Case(group, f"percentile {each:g}") for each in PERCENTILES]
            for index, case in enumerate([*cases, Case(group, "the target's loss of speed", unit="%")]):
                bench.record(case, {name: each[index] for name, each in figures.items()})
