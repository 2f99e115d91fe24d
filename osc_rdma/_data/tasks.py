"""`tasks`: numbers drawn from a counter on rank 0.

A loop may end early on some ranks, so its end can't be collective. Instead the communicator keeps its counters, and a
later call takes over one that all ranks are done with.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Iterator
from typing import SupportsIndex, cast

import numpy as np
from mpi4py import MPI

from osc_rdma._core.collective import collective_call, require_equal
from osc_rdma._data.array.global_array import GlobalArray
from osc_rdma._system.package_lock import locked, locked_methods
from osc_rdma._team.agreement import agree, gather_values


class _Counter:
    def __init__(self, comm: MPI.Intracomm) -> None:
        self.array = GlobalArray(1, np.int64, comm)
        self.user: weakref.ref[_Tasks] | None = None

    def is_idle(self) -> bool:
        tasks = self.user() if self.user else None
        return tasks is None or tasks.counter is not self


@locked_methods
class _Tasks:
    def __init__(self, count: int, counter: _Counter) -> None:
        self._count = count
        self.counter: _Counter | None = counter
        counter.user = weakref.ref(self)

    def __iter__(self) -> _Tasks:
        return self

    def __next__(self) -> int:
        if self.counter and (number := int(self.counter.array.fetch_op(0, 1))) < self._count:
            return number
        self.counter = None
        raise StopIteration


@locked
def tasks(n: SupportsIndex, comm: MPI.Intracomm = MPI.COMM_WORLD) -> Iterator[int]:
    """Collective: an iterator that hands each number of `range(n)` to one rank, whichever asks next."""
    with collective_call(comm):
        return _begin(n, comm)


def _begin(n: SupportsIndex, comm: MPI.Intracomm) -> _Tasks:
    if comm.Get_attr(_keyval()) is None:
        comm.Set_attr(_keyval(), [])
    counters = cast("list[_Counter]", comm.Get_attr(_keyval()))

    def prepare() -> tuple[int, set[int]]:
        if operator.index(n) < 0:
            raise ValueError(f"the number of tasks {n} is negative")
        return operator.index(n), {number for number, counter in enumerate(counters) if counter.is_idle()}

    counts, idle = zip(*gather_values(comm, agree(comm, prepare)), strict=True)
    require_equal("the number of tasks", counts)
    if reusable := set.intersection(*idle):
        counter = counters[min(reusable)]
        agree(comm, lambda: comm.rank or counter.array.accumulate(0, 0, MPI.REPLACE))
    else:
        counters.append(counter := _Counter(comm))
    return _Tasks(counts[0], counter)


@functools.cache
def _keyval() -> int:
    return MPI.Comm.Create_keyval(delete_fn=_free_counters)


@locked
def _free_counters(comm: MPI.Comm, keyval: int, counters: list[_Counter]) -> None:
    # These two lose their attributes while MPI is being finalised, which is too late for a collective.
    if comm not in (MPI.COMM_WORLD, MPI.COMM_SELF):
        for counter in counters:
            counter.array.free()
