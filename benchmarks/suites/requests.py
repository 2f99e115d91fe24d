"""Requests: the cost of one `Rget` of 1 KiB, alone under `Wait` and among 64 under `Waitall`.

Requests overlap only with MPI4PY_RC_THREAD_LEVEL=multiple.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
from mpi4py import MPI
from numpy.testing import assert_array_equal

from ..harness import Batch, Bench
from ..results import Case
from ..windows import FLAVORS, Target, from_origin

SIZE = 1024


@contextmanager
def requested(target: Target, setting: str) -> Iterator[Batch]:
    win, rank = target.win, target.rank
    data = np.arange(target.nbytes // 8).reshape(-1, SIZE // 8)
    results = np.zeros_like(data)
    rows = [(row, target.start + SIZE * index) for index, row in enumerate(results)]

    def batch(count: int) -> None:
        for _ in range(count):
            requests = [win.Rget(row, rank, place) for row, place in rows]
            requests[0].Wait() if len(requests) == 1 else MPI.Request.Waitall(requests)

    if hasattr(win, "stats"):  # ours. A native `Set_info` is collective.
        info = MPI.Info.Create({"osc_rdma_requests": setting})
        win.Set_info(info)
        info.Free()
    with target.epoch():
        win.Put(data, rank, target.start)
        win.Flush(rank)
        yield batch
        assert_array_equal(results, data)


def run(bench: Bench) -> None:
    settings = ("overlap", "finished") if MPI.Query_thread() == MPI.THREAD_MULTIPLE else ("finished",)
    for flavor in FLAVORS:
        for setting in settings:
            for count in (1, 64):
                case = Case(f"{setting}, {flavor}", str(count), count, "requests at a time", nbytes=SIZE)
                trial = from_origin(bench.comm, flavor, partial(requested, setting=setting), count * SIZE)
                bench.compare(case, trial, per=count)
