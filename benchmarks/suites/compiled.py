"""Loops that Numba has compiled, on windows and arrays. The column "native" holds what a group is named after.

All ranks work on an array, and only rank 0 on a window. The native MPI is called from the same loop, through the
addresses of its functions. Without Numba the suite is empty.
"""

import ctypes
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
from mpi4py import MPI

import osc_rdma

from ..harness import Batch, Bench, Skip
from ..results import Case
from ..windows import NativeWin, idle

WORDS = 1 << 16
ADDITIONS = (  # how many, into how many bins, and beside what
    (1_000, 1 << 14, "no batch"),
    (1_000, 1 << 14, "one call"),
    (1_000_000, 1 << 14, "one call"),
    (1_000_000, 1 << 20, "one call"),
)


def put_and_flush(win: Any, rank: int, count: int, one: Any, old: Any, places: Any) -> None:
    for _ in range(count):
        win.Put(one, rank, 0)
        win.Flush(rank)


def fetch_and_add(win: Any, rank: int, count: int, one: Any, old: Any, places: Any) -> None:
    for _ in range(count):
        win.Fetch_and_op(one, old, rank, 0)
        win.Flush(rank)


def random_additions(win: Any, rank: int, count: int, one: Any, old: Any, places: Any) -> None:
    for turn in range(count):
        win.Accumulate(one, rank, places[turn % WORDS])
    win.Flush(rank)


LOOPS = {
    "put and flush": put_and_flush,
    "fetch-and-add and flush": fetch_and_add,
    "additions in a stream": random_additions,
}


@cache
def compiled(loop: Callable[..., None]) -> Callable[..., None]:
    import numba

    return numba.njit(nogil=True)(loop)


@cache
def native_loops() -> dict[str, Callable[..., None]]:
    """The same loops, on a window's handle. Every argument of MPI's travels in an integer register."""
    library = ctypes.CDLL(MPI.__file__)
    put, accumulate, fetch, flush = (
        ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * count)((f"MPI_{name}", library))
        for name, count in (("Put", 8), ("Accumulate", 9), ("Fetch_and_op", 7), ("Win_flush", 2))
    )
    word, add = MPI.INT64_T.handle, MPI.SUM.handle

    def puts(win: int, rank: int, count: int, one: Any, old: Any, places: Any) -> None:
        for _ in range(count):
            put(one.ctypes.data, 1, word, rank, 0, 1, word, win)
            flush(rank, win)

    def fetches(win: int, rank: int, count: int, one: Any, old: Any, places: Any) -> None:
        for _ in range(count):
            fetch(one.ctypes.data, old.ctypes.data, word, rank, 0, add, win)
            flush(rank, win)

    def additions(win: int, rank: int, count: int, one: Any, old: Any, places: Any) -> None:
        for turn in range(count):
            accumulate(one.ctypes.data, 1, word, rank, places[turn % WORDS], 1, word, add, win)
        flush(rank, win)

    return dict(zip(LOOPS, map(compiled, (puts, fetches, additions)), strict=True))


@contextmanager
def looping(window_class: type[MPI.Win], comm: MPI.Intracomm, name: str, beside_python: bool) -> Iterator[Batch]:
    is_native = window_class is NativeWin and not beside_python
    win = (NativeWin if is_native else osc_rdma.Win).Allocate(8 * WORDS, 8, comm=comm)
    np.frombuffer(win.tomemory(), np.int64)[:] = 0
    loop = LOOPS[name] if window_class is NativeWin else compiled(LOOPS[name])
    run = partial(native_loops()[name], win.handle) if is_native else partial(loop, win)
    buffers = np.ones(1, np.int64), np.zeros(1, np.int64), np.random.default_rng(0).integers(WORDS, size=WORDS)
    last, counts = comm.size - 1, []

    def batch(count: int) -> None:
        counts.append(count)
        run(last, count, *buffers)

    comm.Barrier()
    win.Lock_all()
    yield batch if comm.rank == 0 else idle
    if comm.rank == 0:
        win.Get(words := np.empty(WORDS, np.int64), last)
        win.Flush(last)
        assert words.sum() == (1 if LOOPS[name] is put_and_flush else sum(counts))
    win.Unlock_all()
    win.Free()


def sort_by_owner(frontier: Any, edges: Any, part: int, counts: Any) -> Any:
    """The frontier's neighbours. Each rank has `part` vertices."""
    for vertex in frontier:
        for neighbour in edges[vertex]:
            counts[neighbour // part] += 1
    places, packed = np.cumsum(counts) - counts, np.empty(counts.sum(), np.int64)
    for vertex in frontier:
        for neighbour in edges[vertex]:
            packed[places[neighbour // part]] = neighbour % part
            places[neighbour // part] += 1
    return packed


def mark(levels: Any, vertices: Any, level: int) -> None:
    for vertex in vertices:
        levels[vertex] = min(levels[vertex], level)


def search_by_alltoallv(comm: MPI.Intracomm, edges: Any) -> Any:
    levels, level = np.full(len(edges), import_module("examples.breadth_first_search").UNSEEN, np.int32), 1
    if comm.rank == 0:
        levels[0] = level
    while comm.allreduce(len(frontier := np.flatnonzero(levels == level))):
        level += 1
        sent, received = np.zeros((2, comm.size), np.int64)
        packed = compiled(sort_by_owner)(frontier, edges, len(edges), sent)
        comm.Alltoall(sent, received)
        vertices = np.empty(received.sum(), np.int64)
        comm.Alltoallv([packed, sent], [vertices, received])
        compiled(mark)(levels, vertices, level)
    return levels


@contextmanager
def searching(window_class: type[MPI.Win], comm: MPI.Intracomm) -> Iterator[Batch]:
    example = import_module("examples.breadth_first_search")
    if window_class is NativeWin and example.VERTICES % comm.size:
        raise Skip("the ranks must have equally many vertices")
    search, results = search_by_alltoallv if window_class is NativeWin else example.run, deque(maxlen=1)
    edges = example.edges_of(example.own_vertices(comm))
    yield lambda count: results.extend(search(comm, edges) for _ in range(count))
    example.check(results[-1], comm)


def add_each(array: Any, places: Any, values: Any) -> None:
    for turn in range(len(places)):
        array.accumulate(places[turn], values[turn])


@contextmanager
def adding(window_class: type[MPI.Win], comm: MPI.Intracomm, size: int, bins: int, rival: str) -> Iterator[Batch]:
    places, ones, counts = np.random.default_rng(comm.rank).integers(bins, size=size), np.ones(size, np.int64), []
    with osc_rdma.GlobalArray(bins, np.int64, comm) as array:

        def batch(count: int) -> None:
            counts.append(count)
            for _ in range(count):
                if window_class is not NativeWin:
                    with array.batch():
                        compiled(add_each)(array, places, ones)
                else:
                    (compiled(add_each) if rival == "no batch" else type(array).accumulate)(array, places, ones)

        yield batch
        expected = comm.allreduce(np.bincount(places, minlength=bins)) * sum(counts)
        assert (array.reduce(np.add, ()) == expected).all()


def run(bench: Bench) -> None:
    if not find_spec("numba"):
        return
    case = Case("breadth-first search", "beside its form with Alltoallv")
    bench.compare(case, partial(searching, comm=bench.comm), count=4, repeats=21)
    for size, bins, rival in ADDITIONS:
        case = Case(f"{size:,} additions into {bins:,} bins, in a batch", f"beside {rival}")
        bench.compare(case, partial(adding, comm=bench.comm, size=size, bins=bins, rival=rival), per=size)
    for group, beside_python in (("beside the native MPI, compiled", False), ("beside osc_rdma from Python", True)):
        for name in LOOPS:
            bench.compare(Case(group, name), partial(looping, comm=bench.comm, name=name, beside_python=beside_python))
