"""Attach and look-up on a dynamic window, against the number of regions attached."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice

import numpy as np
from mpi4py import MPI
from numpy.testing import assert_array_equal
from numpy.typing import NDArray

from ..harness import Batch, Bench, Skip
from ..results import Case
from ..windows import NativeWin, idle

Region = NDArray[np.int64]

# Open MPI keeps a lock after it refuses a region, so its limit (48 or 64) can't be found by trying.
OPEN_MPI_REGIONS = 40
SET_UP_SECONDS = 5.0


def make_regions(count: int) -> list[Region]:
    """Return regions of one word that holds its index, in random order of address.

    They are spread over 4 MiB, so that a few regions never share a page: some MPIs take that for an overlap.
    """
    words = np.zeros((count, max(8, (1 << 19) // count)), np.int64)
    order = np.random.default_rng(1).permutation(count)
    words[order, 0] = np.arange(count)
    return [words[row, :1] for row in order]


def attach_all(win: MPI.Win, regions: list[Region]) -> tuple[int, str]:
    """Return how many regions were attached, and the reason if that is not all."""
    deadline = time.perf_counter() + SET_UP_SECONDS
    for done, region in enumerate(regions):
        if time.perf_counter() > deadline:
            return done, f"attached only {done:,} regions in {SET_UP_SECONDS:g} s"
        try:
            win.Attach(region)
        except MPI.Exception as error:
            if error.Get_error_class() != MPI.ERR_RMA_ATTACH:
                raise
            return done, f"refused region {done + 1:,}"
    return len(regions), ""


@contextmanager
def populated(window_class: type[MPI.Win], comm: MPI.Intracomm, count: int) -> Iterator[tuple[MPI.Win, list[Region]]]:
    """Yield a window with `count` regions attached on the last rank, and this rank's regions."""
    if window_class is NativeWin and MPI.get_vendor()[0] == "Open MPI" and count > OPEN_MPI_REGIONS:
        raise Skip(f"not tried past {OPEN_MPI_REGIONS} regions")
    win = window_class.Create_dynamic(comm=comm)
    regions = make_regions(count) if comm.rank == comm.size - 1 else []
    done, failure = attach_all(win, regions)
    failure = comm.bcast(failure, root=comm.size - 1)
    if not failure:
        yield win, regions
    comm.Barrier()
    for region in regions[:done]:
        win.Detach(region)
    win.Free()
    if failure:
        raise Skip(failure)


@contextmanager
def reattach(window_class: type[MPI.Win], comm: MPI.Intracomm, count: int) -> Iterator[Batch]:
    with populated(window_class, comm, count) as (win, regions):
        upcoming = cycle(regions)

        def batch(steps: int) -> None:
            for region in islice(upcoming, steps):
                win.Detach(region)
                win.Attach(region)

        yield batch


@contextmanager
def look_up(window_class: type[MPI.Win], comm: MPI.Intracomm, count: int) -> Iterator[Batch]:
    with populated(window_class, comm, count) as (win, regions):
        rank = comm.size - 1
        addresses = comm.bcast([MPI.Get_address(region) for region in regions], root=rank)
        if comm.rank != 0:
            yield idle
            return
        upcoming, word, total = cycle(addresses), np.full(1, -1, np.int64), 0

        def batch(steps: int) -> float:
            nonlocal total
            begin = time.perf_counter()
            for address in islice(upcoming, steps):
                win.Get(word, rank, address)
                win.Flush(rank)
            elapsed = time.perf_counter() - begin
            total += steps
            assert_array_equal(word, (total - 1) % count)
            return elapsed

        win.Lock_all()
        yield batch
        win.Unlock_all()


def run(bench: Bench) -> None:
    for group, trial in (("detach and attach one region", reattach), ("get 8 B from a random region", look_up)):
        for count in bench.choose(full=[1, 10, 40, 100, 1000, 10_000, 100_000], quick=[1, 40, 1000]):
            case = Case(group, f"{count:,} attached", count, "regions attached")
            bench.compare(case, partial(trial, comm=bench.comm, count=count))
