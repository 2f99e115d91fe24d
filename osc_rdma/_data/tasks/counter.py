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

_Users = dict[GlobalArray, "weakref.ref[_Tasks]"]  # a communicator's counters, each with its latest user


@locked_methods
class _Tasks(Iterator[int]):
    def __init__(self, count: int, counter: GlobalArray) -> None:
        self._count = count
        self.counter: GlobalArray | None = counter

    def __next__(self) -> int:
        if self.counter is not None and (number := int(self.counter.fetch_op(0, 1))) < self._count:
            return number
        self.counter = None
        raise StopIteration


@locked
def tasks(n: SupportsIndex, comm: MPI.Intracomm = MPI.COMM_WORLD) -> Iterator[int]:
    """Collective: an iterator that hands each number of `range(n)` to one rank, whichever asks next."""

    def prepare() -> tuple[int, set[int]]:
        if operator.index(n) < 0:
            raise ValueError(f"the number of tasks {n} is negative")
        held = [getattr(user(), "counter", None) for user in users.values()]
        return operator.index(n), {number for number, counter in enumerate(held) if counter is None}

    with collective_call(comm):
        if comm.Get_attr(_keyval()) is None:
            comm.Set_attr(_keyval(), {})
        users = cast("_Users", comm.Get_attr(_keyval()))
        counts, idle = zip(*gather_values(comm, agree(comm, prepare)), strict=True)
        require_equal("the number of tasks", counts)
        if reusable := set.intersection(*idle):
            counter = list(users)[min(reusable)]
            agree(comm, lambda: comm.rank or counter.accumulate(0, 0, MPI.REPLACE))
        else:
            counter = GlobalArray(1, np.int64, comm)
        users[counter] = weakref.ref(iterator := _Tasks(counts[0], counter))
        return iterator


@functools.cache
def _keyval() -> int:
    return MPI.Comm.Create_keyval(delete_fn=_free_counters)


@locked
def _free_counters(comm: MPI.Comm, keyval: int, users: _Users) -> None:
    # These two lose their attributes while MPI is being finalised, which is too late for a collective.
    if comm not in (MPI.COMM_WORLD, MPI.COMM_SELF):
        for counter in users:
            counter.free()
