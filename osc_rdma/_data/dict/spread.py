"""Make and free the shards of a dict or a task pool.

Their domain has no data. It gives them the ranks' servers, a barrier, and an end when all ranks have dropped them.
"""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Callable
from typing import TypeVar

from mpi4py import MPI

from osc_rdma._core import dropped
from osc_rdma._core.window_spec import WindowSpec, default_spec
from osc_rdma._data.dict.shard_service import Service
from osc_rdma._data.dict.shards import Shards
from osc_rdma._diagnosis.domains import create_domain
from osc_rdma._memory import files
from osc_rdma._memory.hash_table import Table
from osc_rdma._team.agreement import agree, broadcast, gather
from osc_rdma._transports.handlers import Mailboxes

_T = TypeVar("_T")


class Spread:
    """Within a `collective_call`. This rank has dropped the `noun` when `holder` goes."""

    def __init__(self, holder: object, comm: MPI.Intracomm, noun: str) -> None:
        spec = default_spec(MPI.WIN_FLAVOR_ALLOCATE, 8)
        if isinstance(spec, WindowSpec):  # a call is no accumulate, whichever way those are to take
            settings = spec.settings._replace(accumulate="auto")
            spec = spec._replace(settings=settings, digest=settings.digest())
        domain = self.domain = create_domain(comm, spec, is_written=False, synchronises=True)
        self._noun, self._closing = noun, contextlib.ExitStack()
        self._watcher = dropped.watch(holder, dropped.Note(domain, lambda: False, self.free))
        has_servers = domain.plan.keyed.capabilities.applies if domain.plan.keyed else domain.plan.maps
        service = None
        if comm.size > 1 and not has_servers:
            service = Service(domain.team, comm)
            domain.held.append(service)
            self._closing.callback(service.free)
        self.shards = Shards(domain, self._open_table, service.ask if service else None)
        self._closing.callback(self.shards.forget)
        self._files = gather(comm, self.agree(comm, self._make_table))
        if service:
            self.agree(comm, lambda: service.start(self.own))
        self.seeds: list[int] = broadcast(comm, [secrets.randbits(64) for _ in range(3)], 0)

    def agree(self, comm: MPI.Intracomm, step: Callable[[], _T]) -> _T:
        """Collective: a step of the making. If it fails on one rank, all free the shards, and raise."""
        try:
            return agree(comm, step)
        except Exception:
            self.free()
            raise

    def free(self) -> None:
        """Collective: end the shards, unless they have ended."""
        if not (self.domain.is_freed or MPI.Is_finalized()):
            self.domain.require_open()
            self.domain.agree_to_close(lambda: None)
            with self._closing:
                self.domain.close(f"the {self._noun} has been freed")
            self._watcher.detach()

    def _make_table(self) -> tuple[int, int]:
        fd, inode = files.create()
        self._closing.callback(os.close, fd)
        self.own = Table.create(fd, self.domain.rank, len(self.domain.team.neighbours))
        self._closing.callback(delattr, self, "own")
        self.domain.held.append(Mailboxes(self.domain.memory.control.address, self.own))
        return fd, inode

    def _open_table(self, rank: int) -> Table | None:
        team = self.domain.team
        if rank == team.rank or not self.domain.plan.maps_rank(rank):
            return self.own if rank == team.rank else None
        try:
            fd = team.addresses[rank].open(*self._files[2 * rank : 2 * rank + 2])
            try:
                return Table.open(fd, team.rank)
            finally:
                os.close(fd)
        except OSError as error:
            raise team.unreachable(rank, error) from None
