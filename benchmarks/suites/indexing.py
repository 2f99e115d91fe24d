"""GlobalArray's smallest and largest accesses, from rank 0.

The column "native" holds what a group is named after: the same transfer and a flush on osc_rdma's own `Win`, with all
buffers and datatypes made beforehand; or NumPy on a private array.
"""

import timeit
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
from mpi4py import MPI

import osc_rdma

from ..harness import Batch, Bench
from ..results import Case
from ..windows import NativeWin, idle

SIDE = 64
# What the array does, and what the window does. Row `i` is the last rank's.
SMALL = {
    "get": ("a[i, 3]", "win.Get(old, last, 3)"),
    "put": ("a[i, 3] = 1", "win.Put(one, last, 3)"),
    "fetch_op": ("a.fetch_op((i, 3), 1)", "win.Fetch_and_op(one, old, last, 3)"),
    "compare_swap": ("a.compare_swap((i, 3), 1, 1)", "win.Compare_and_swap(one, one, old, last, 3)"),
    "get of 8 x 8": ("a[i : i + 8, 8:16]", "win.Get(patch, last, box)"),
    "put of 8 x 8": ("a[i : i + 8, 8:16] = patch", "win.Put(patch, last, box)"),
}
LARGE = "a[:] = 7", "a[:, 0] = 1", "a[::2] = other[::2]", "a[:] = other[::-1]", "a[:]", "a[:, 1]", "a[::-1]"


def timed(statement: str, comm: MPI.Intracomm, names: dict[str, Any]) -> Batch:
    return timeit.Timer(statement, globals=names).timeit if comm.rank == 0 else idle


@contextmanager
def small(window_class: type[MPI.Win], comm: MPI.Intracomm, name: str) -> Iterator[Batch]:
    last, ours, theirs = comm.size - 1, *SMALL[name]
    names: dict[str, Any] = {"last": last, "i": last * SIDE, "patch": np.ones((8, 8), np.int64)}
    if window_class is not NativeWin:
        with osc_rdma.GlobalArray((comm.size * SIDE, SIDE), np.int64, comm) as array:
            yield timed(ours, comm, names | {"a": array})
        return
    win, box = osc_rdma.Win.Allocate(8 * SIDE * SIDE, 8, comm=comm), MPI.INT64_T.Create_vector(8, 8, SIDE).Commit()
    names |= {"win": win, "one": np.ones(1, np.int64), "old": np.ones(1, np.int64), "box": (8, 1, box)}
    win.Lock_all()
    yield timed(f"{theirs}; win.Flush(last)", comm, names)
    win.Unlock_all()
    win.Free()
    box.Free()


@contextmanager
def large(window_class: type[MPI.Win], comm: MPI.Intracomm, statement: str, nbytes: int) -> Iterator[Batch]:
    shape = (nbytes // 16, 2)
    other = np.ones(shape if comm.rank == 0 and "other" in statement else 0)
    with ExitStack() as stack:
        if window_class is NativeWin:
            array = np.ones(shape if comm.rank == 0 else 0)
            statement += "" if "=" in statement else ".copy()"
        else:
            array = stack.enter_context(osc_rdma.GlobalArray(shape, float, comm))
        yield timed(statement, comm, {"a": array, "other": other})


def run(bench: Bench) -> None:
    for name in SMALL:
        bench.compare(Case("small, beside Win", name), partial(small, comm=bench.comm, name=name))
    mib = bench.choose(full=512, quick=32)
    for statement in LARGE:
        trial = partial(large, comm=bench.comm, statement=statement, nbytes=mib << 20)
        bench.compare(Case(f"{mib} MiB in two columns, beside NumPy", statement), trial, count=1, repeats=5)
