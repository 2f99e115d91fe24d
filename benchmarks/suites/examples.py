"""The examples from end to end, window creation included and their checks left out."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module

from mpi4py import MPI

from ..harness import Batch, Bench
from ..results import Case

# Each has `run(window_class, comm)` and `check(result, comm)`.
EXAMPLES = ("hash_table",)


@contextmanager
def end_to_end(window_class: type[MPI.Win], comm: MPI.Intracomm, name: str) -> Iterator[Batch]:
    example = import_module(f"examples.{name}")

    def batch(count: int) -> float:
        begin = time.perf_counter()
        results = [example.run(window_class, comm) for _ in range(count)]
        elapsed = time.perf_counter() - begin
        for result in results:
            example.check(result, comm)
        return elapsed

    yield batch


def run(bench: Bench) -> None:
    for name in EXAMPLES:
        bench.compare(Case("one run", name), partial(end_to_end, comm=bench.comm, name=name), count=1, repeats=5)
