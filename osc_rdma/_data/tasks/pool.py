"""`TaskPool`: work stealing, on shards as a dict has them. A rank runs its newest task, and thieves take its oldest.

The word of rank 0's shard counts the idle ranks. A thief leaves that count before it steals, so when all ranks are idle
no task is left anywhere. The first mark of that shard says how the loops end. A failure is marked on all other shards
too, where even a busy rank sees it.
"""

from __future__ import annotations

import contextlib
import itertools
import random
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from mpi4py import MPI

from osc_rdma._core.collective import collective_call
from osc_rdma._data.dict.dict_keys import Keys
from osc_rdma._data.dict.single_keys import Entries
from osc_rdma._data.dict.spread import Spread
from osc_rdma._system.errors import Error, Lost, lost
from osc_rdma._system.package_lock import locked_methods
from osc_rdma._system.wait import until

if TYPE_CHECKING:
    from typing_extensions import Self

_Task = TypeVar("_Task")
_NO_TASK: Any = object()
_FINISHED = -1  # a mark. The others are `1 + rank` for one that has left its loop, and `-2 - rank` for a lost one
_LOOT = 1 << 18  # bytes, past which a thief takes no more tasks
_FAR_VICTIMS = 4  # that a round of stealing draws
_REST = 2e-5  # seconds after a round that finds nothing. It doubles, up to 1 ms, or to this much for each rank


@locked_methods
class TaskPool(Generic[_Task]):
    """Tasks that may make more tasks. Making a pool is collective, and each rank gives its own `initial` ones.

    All ranks loop over it, once. Each task goes to one of them, and all loops end when no task is left or running.
    If a rank leaves its loop before that, the others' loops raise an `MPI.Exception`.
    """

    __module__ = "osc_rdma"

    def __init__(self, initial: Iterable[_Task] | None = None, comm: MPI.Intracomm = MPI.COMM_WORLD) -> None:
        with collective_call(comm):
            spread = self._spread = Spread(self, comm, "task pool")
            self._shards, self._team = spread.shards, spread.domain.team
            self._own = Entries(spread.shards, Keys(spread.seeds), home=comm.rank)
            self._stack: list[int] = []  # the keys of this rank's tasks, of which the first may have been stolen
            self._numbers, self._random = itertools.count(), random.Random()
            self._is_busy, self._is_looping = True, False
            self._mark, self._rest, self._due = 0, 0.0, 0.0
            spread.agree(comm, lambda: list(map(self.put, reversed([] if initial is None else list(initial)))))

    def put(self, task: _Task) -> None:
        """Add a copy of a picklable task: before this rank's loop, or from inside it."""
        if not self._is_busy:
            raise Error(MPI.ERR_RMA_SYNC, "a task can be put only before the pool's loop, or from inside it")
        self._own[number := next(self._numbers)] = task
        self._stack.append(number)

    def __iter__(self) -> Iterator[_Task]:
        if self._is_looping:
            raise Error(MPI.ERR_RMA_SYNC, "this rank is in a loop over the pool already")
        self._is_looping = True
        try:
            while (task := self._next()) is not _NO_TASK:
                yield task
        except BaseException as error:  # GeneratorExit, if it is the program's loop that has raised
            self._leave(error)
            raise
        finally:
            self._is_looping = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._leave(error)

    def _next(self) -> Any:
        self._mark = self._mark or self._spread.own.mark
        while self._stack and not self._mark:
            if (task := self._own.pop(self._stack.pop(), _NO_TASK)) is not _NO_TASK:
                return task
        if not self._mark:
            self._rest = self._due = 0.0
            self._become_idle(1)
            [task] = until(self._look_for_work, self._team, cause=self._spread)
            if task is not _NO_TASK:
                return task
        self._is_busy = False
        if self._mark > 0:
            raise Error(MPI.ERR_OTHER, f"rank {self._mark - 1} has left the pool's loop, by an exception or a break")
        if self._mark < _FINISHED:
            raise lost(-2 - self._mark, "the pool's tasks cannot all be run")
        self._spread.free()
        return _NO_TASK

    def _become_idle(self, change: int) -> None:
        """With a change of 0, only look whether all ranks are."""
        self._is_busy = False
        idle, self._mark = self._shards.add(0, change)
        if idle == self._team.size and not self._mark:
            self._mark = self._shards.mark(0, _FINISHED)

    def _look_for_work(self) -> list[Any]:
        """A task to run, or `_NO_TASK` at the end; or nothing yet."""
        if not self._mark and time.monotonic() >= self._due:
            for victim in self._victims():
                self._shards.add(0, -1)
                if loot := [task for _, task in self._own._take_oldest(victim, _LOOT)]:
                    self._is_busy = True
                    for task in loot[:-1]:
                        self.put(task)
                    return loot[-1:]
                self._shards.add(0, 1)
            self._become_idle(0)
            self._rest = min(2 * self._rest or _REST, _REST * max(self._team.size, 50))
            self._due = time.monotonic() + self._rest
        self._mark = self._mark or self._spread.own.mark
        return [_NO_TASK] if self._mark else []

    def _victims(self) -> Iterator[int]:
        """Ranks that have just had tasks: those of this host, and then a few others."""
        team, draw = self._team, self._random.sample
        far = [rank for rank in draw(range(team.size), min(team.size, _FAR_VICTIMS)) if not team.is_near(rank)]
        for rank in (*draw(team.neighbours, len(team.neighbours)), *far):
            if rank != team.rank and self._shards.counts([rank])[0]:
                yield rank

    def _leave(self, error: BaseException | None) -> None:
        """Tell the other ranks, unless the end is settled."""
        self._is_busy = False
        if self._mark or self._spread.domain.closed or MPI.Is_finalized():
            return
        self._mark = -2 - error.rank if isinstance(error, Lost) else self._team.rank + 1
        for rank in dict.fromkeys([0, *self._team.neighbours, *range(self._team.size)]):
            if self._mark not in (_FINISHED, -2 - rank):
                with contextlib.suppress(MPI.Exception):  # a rank that is lost
                    self._mark = self._shards.mark(rank, self._mark)
        if self._mark == _FINISHED:  # the others are waiting to free the pool
            self._spread.free()
