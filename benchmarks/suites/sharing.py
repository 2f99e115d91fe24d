"""`share` and `share_array` beside the recipe on a native window; and what they give beside a private array."""

import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import osc_rdma

from ..harness import Batch, Bench
from ..results import Case, size_name
from ..windows import NativeWin

Table = NDArray[np.int64]
READS = 1 << 20
RESTS = [("memory just freed", 0.0), ("idle memory", 4.0)]


@contextmanager
def by_recipe(table: Table | None, comm: MPI.Intracomm) -> Iterator[Table]:
    host = comm.Split_type(MPI.COMM_TYPE_SHARED)
    firsts = comm.Split(0 if host.rank == 0 else MPI.UNDEFINED)
    size = comm.bcast(None if table is None else table.nbytes)
    win = NativeWin.Allocate_shared(size if host.rank == 0 else 0, 8, comm=host)
    shared = np.frombuffer(win.Shared_query(0)[0], np.int64)
    if table is not None:
        shared[:] = table
    if firsts:
        firsts.Bcast(shared)
    host.Barrier()
    yield shared
    for each in (win, host, firsts):
        each.free()


@contextmanager
def by_share(table: Table | None, comm: MPI.Intracomm) -> Iterator[Table]:
    yield osc_rdma.share(table, comm)


@contextmanager
def sharing(window_class: type[MPI.Win], comm: MPI.Intracomm, count: int, rest: float) -> Iterator[Batch]:
    """Each timed call comes `rest` seconds after the same call's memory was freed, which is not timed.

    A virtual machine may hand idle memory back to its host, and then pays for each page's return.
    """
    table, way = np.arange(count) if comm.rank == 0 else None, by_recipe if window_class is NativeWin else by_share

    def once() -> float:
        comm.Barrier()
        begin = time.perf_counter()
        with way(table, comm) as shared:
            elapsed = time.perf_counter() - begin
            assert shared[-1] == count - 1
        return elapsed

    def batch(_: int) -> float:
        once()
        time.sleep(rest)
        return once()

    yield batch


@contextmanager
def reading(window_class: type[MPI.Win], comm: MPI.Intracomm, count: int) -> Iterator[Batch]:
    if window_class is NativeWin:
        table = np.arange(count)
    else:
        table = osc_rdma.share(np.arange(count) if comm.rank == 0 else None, comm)
    indices, found = np.random.default_rng(comm.rank).integers(count, size=READS), np.empty(READS, np.int64)

    def batch(repeats: int) -> None:
        for _ in range(repeats):
            table.take(indices, out=found, mode="clip")

    yield batch
    assert (found == indices).all()


@contextmanager
def loading(window_class: type[MPI.Win], comm: MPI.Intracomm, count: int) -> Iterator[Batch]:
    """From a file in the page cache. For the recipe, rank 0 maps it."""
    with tempfile.TemporaryDirectory() as folder:
        path = comm.bcast(Path(folder, "table.npy"))
        if comm.rank == 0:
            np.save(path, np.arange(count))

        def batch(repeats: int) -> None:
            for _ in range(repeats):
                if window_class is NativeWin:
                    with by_recipe(np.load(path, "r") if comm.rank == 0 else None, comm) as shared:
                        assert shared[-1] == count - 1
                else:
                    assert osc_rdma.share_array(path, comm)[-1] == count - 1

        yield batch


@contextmanager
def handing(window_class: type[MPI.Win], comm: MPI.Intracomm, count: int) -> Iterator[Batch]:
    """Each rank's worker sums the array."""
    shared = osc_rdma.share(np.arange(count) if comm.rank == 0 else None, comm)
    table = shared.copy() if window_class is NativeWin else shared
    with multiprocessing.get_context("spawn").Pool(1) as pool:

        def batch(repeats: int) -> None:
            for _ in range(repeats):
                assert pool.apply(np.sum, [table]) == count * (count - 1) // 2

        yield batch


def run(bench: Bench) -> None:
    nbytes = bench.choose(full=1 << 30, quick=64 << 20)
    group, options = size_name(nbytes), {"comm": bench.comm, "count": nbytes // 8}
    for name, rest in bench.choose(full=RESTS, quick=RESTS[:1]):
        trial = partial(sharing, rest=rest, **options)
        bench.compare(Case(group, f"share into {name}, beside the recipe"), trial, count=1, repeats=5)
    bench.compare(Case(group, f"{READS:,} random reads, beside a private array"), partial(reading, **options))
    for nbytes in (1 << 20, bench.choose(full=256 << 20, quick=16 << 20)):
        group, options = size_name(nbytes), {"comm": bench.comm, "count": nbytes // 8}
        bench.compare(Case(group, "share_array of a file, beside the recipe"), partial(loading, **options), repeats=5)
        bench.compare(
            Case(group, "to a spawned worker, beside a private array"), partial(handing, **options), repeats=5
        )
