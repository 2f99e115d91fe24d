"""A busy target: the mean of 100 operations begun while the target runs Python code for 0.1 s.

A window that needs its target to call MPI stalls once, for the rest of that time, so its figure grows with it.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from mpi4py import MPI

from .. import operations
from ..harness import Batch, Bench, Trial
from ..results import Case
from ..windows import FLAVORS, Operation, from_origin

OPERATIONS = 100
BUSY_SECONDS = 0.1
HEAD_START = 0.005  # lets the target leave MPI before the first operation


def compute() -> None:
    end = time.perf_counter() + HEAD_START + BUSY_SECONDS
    while time.perf_counter() < end:
        pass


def busy_target(comm: MPI.Intracomm, flavor: str, operation: Operation) -> Trial:
    """Make a trial that must be compared with a fixed `count`."""

    @contextmanager
    def trial(window_class: type[MPI.Win]) -> Iterator[Batch]:
        with from_origin(comm, flavor, operation)(window_class) as operate:

            def batch(count: int) -> float:
                if comm.rank == comm.size - 1:
                    compute()
                    return 0.0
                time.sleep(HEAD_START)
                begin = time.perf_counter()
                operate(count)
                return time.perf_counter() - begin

            yield batch

    return trial


CASES = {
    "put": operations.put,
    "get": operations.get,
    "accumulate": operations.accumulate,
    "fetch-and-add": operations.fetch_add,
    "lock, put, unlock": operations.lock_put_unlock,
}


def run(bench: Bench) -> None:
    for flavor in FLAVORS:
        for name, operation in bench.choose(full=CASES, quick={"fetch-and-add": operations.fetch_add}).items():
            bench.compare(Case(flavor, name), busy_target(bench.comm, flavor, operation), count=OPERATIONS, repeats=5)
