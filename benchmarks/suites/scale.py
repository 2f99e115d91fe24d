"""What a window costs against the number of ranks: time, memory, descriptors and mappings.

Run it by itself, once for each rank count, since the first window of a process pays for what later ones share. With
more ranks than cores, the times of collective calls are mostly the scheduler's.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from mpi4py import MPI
from numpy.testing import assert_array_equal
from numpy.typing import NDArray

from ..harness import Batch, Bench
from ..results import MICROSECONDS, Case
from ..windows import Target, from_all, from_origin
from . import creation, epochs

WINDOW_BYTES = 4096
RESOURCES = {"memory": "KiB", "descriptors": "fds", "mappings": "maps"}


def usage() -> NDArray[np.float64]:
    """Return this process's use of `RESOURCES`. Memory is proportional: a shared page counts once over all ranks."""
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    memory = next(int(line.split()[1]) for line in lines if line.startswith("Pss:"))
    descriptors = len(list(Path("/proc/self/fd").iterdir()))
    mappings = len(Path("/proc/self/maps").read_text().splitlines())
    return np.array([memory, descriptors, mappings], float)


def footprints(window_class: type[MPI.Win], comm: MPI.Intracomm, further: int) -> list[NDArray[np.float64]]:
    """Return the mean growth of a rank for its first window, and the median of that over further ones."""
    # MPICH grows its pool of communicators in steps of megabytes, which would be charged to whichever class goes first.
    for duplicate in [comm.Dup() for _ in range(4 * further)]:
        duplicate.Free()
    comm.allreduce(usage())  # so that the measurement's own memory is not counted
    windows, readings = [], [usage()]
    for _ in range(1 + further):
        windows.append(window_class.Allocate(WINDOW_BYTES, comm=comm))
        readings.append(usage())
    steps = np.diff(comm.allreduce(np.array(readings)), axis=0) / comm.size
    for win in windows:
        win.Free()
    return [steps[0], np.median(steps[1:], axis=0)]


@contextmanager
def lock_all(target: Target) -> Iterator[Batch]:
    win = target.win

    def batch(count: int) -> None:
        for _ in range(count):
            win.Lock_all()
            win.Unlock_all()

    yield batch


@contextmanager
def flush_all(target: Target) -> Iterator[Batch]:
    win, rank, start = target.win, target.rank, target.start
    data = np.array([7])

    def batch(count: int) -> None:
        for _ in range(count):
            win.Put(data, rank, start)
            win.Flush_all()

    with target.epoch():
        yield batch
        assert_array_equal(target.read(), data)


def run(bench: Bench) -> None:
    comm = bench.comm

    def case(group: str, unit: str = MICROSECONDS) -> Case:
        return Case(group, f"{comm.size} ranks", comm.size, "ranks", unit=unit)

    further = bench.choose(full=9, quick=3)
    # Whichever goes first also pays for buffers that the MPI touches for the first time. Let that be osc_rdma.
    growth = {name: footprints(bench.windows[name], comm, further) for name in reversed(bench.windows)}
    for stage, which in enumerate(("the first window", "each further window")):
        for index, (resource, unit) in enumerate(RESOURCES.items()):
            costs = {name: float(stages[stage][index]) for name, stages in growth.items()}
            bench.record(case(f"{resource} on a rank for {which}", unit), costs)

    create = partial(creation.create_and_free, comm=comm, method="Allocate", nbytes=WINDOW_BYTES)
    bench.compare(case("Allocate and Free"), create, repeats=3)
    bench.compare(case("one put and Fence"), from_all(comm, "allocate", epochs.fence), repeats=3)
    bench.compare(case("Lock_all and Unlock_all on one rank"), from_origin(comm, "allocate", lock_all), repeats=3)
    bench.compare(case("one put and Flush_all on one rank"), from_origin(comm, "allocate", flush_all), repeats=3)
