"""The thread that runs calls to this rank's shard, on transports that can only put and get: `mpi` and plug-ins."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from osc_rdma._system.errors import Error, Lost
from osc_rdma._team.collectives import finish
from osc_rdma._team.rpc import Rpc
from osc_rdma._team.team import Team, private_copy

_abort_statuses: list[Any] = []


class Service(Rpc):
    """Collective."""

    def __init__(self, team: Team, comm: MPI.Intracomm, handle: Callable[..., Any]) -> None:
        super().__init__(team, private_copy(comm), handle)
        _watch_for_abort()

    def listen(self) -> None:
        if not self._team.threaded:
            cause = "a dict or a task pool needs MPI.THREAD_MULTIPLE on this transport"
            raise Error(MPI.ERR_UNSUPPORTED_OPERATION, cause)
        super().listen()

    def stop(self) -> None:
        """Collective, at exit too: other ranks may still be calling. Unless this exit is to abort the job."""
        if self._thread.is_alive() and not any(_abort_statuses):
            with contextlib.suppress(Lost):
                finish(self._comm.Ibarrier(), self._team)
        super().stop()

    def free(self) -> None:
        self.stop()
        self._comm.Free()


@functools.cache
def _watch_for_abort() -> None:
    """`python -m mpi4py` notes an uncaught exception or a bad exit by this call, and aborts after `atexit`."""
    native = vars(MPI)["_set_abort_status"]

    def set_abort_status(status: Any) -> None:
        _abort_statuses.append(status)
        native(status)

    vars(MPI).update(_set_abort_status=set_abort_status)
