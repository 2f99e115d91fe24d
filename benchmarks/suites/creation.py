"""Creating a window and freeing it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
from mpi4py import MPI

from ..harness import Batch, Bench
from ..results import Case, size_name


def constructor(window_class: type[MPI.Win], comm: MPI.Intracomm, method: str, nbytes: int) -> Callable[[], MPI.Win]:
    arguments = {"Create": (np.zeros(nbytes, np.uint8),), "Create_dynamic": ()}.get(method, (nbytes,))
    return partial(getattr(window_class, method), *arguments, comm=comm)


@contextmanager
def create_and_free(window_class: type[MPI.Win], comm: MPI.Intracomm, method: str, nbytes: int) -> Iterator[Batch]:
    create = constructor(window_class, comm, method, nbytes)

    def batch(count: int) -> None:
        for _ in range(count):
            create().Free()

    yield batch


def run(bench: Bench) -> None:
    host = bench.comm.Split_type(MPI.COMM_TYPE_SHARED)
    sizes = bench.choose(full=[4 << 10, 1 << 20, 16 << 20], quick=[4 << 10])
    for method, comm in (("Allocate", bench.comm), ("Allocate_shared", host), ("Create", bench.comm)):
        for size in sizes:
            trial = partial(create_and_free, comm=MPI.Intracomm(comm), method=method, nbytes=size)
            bench.compare(Case("create and free", f"{method}, {size_name(size)}"), trial)
    trial = partial(create_and_free, comm=bench.comm, method="Create_dynamic", nbytes=0)
    bench.compare(Case("create and free", "Create_dynamic"), trial)
    host.Free()
