from array import array
from collections.abc import Sequence
from typing import final

from mpi4py import MPI

from osc_rdma._system.signals import Deferral
from osc_rdma._system.wait import Progress
from osc_rdma._team.shm_collectives import BarrierSlot
from osc_rdma._team.team import Team

RPC_TAG: int
DEADLOCK_TAG: int

def finish(
    request: MPI.Request, progress: Progress | None = None, *, comm: MPI.Comm | None = None, is_arrival: bool = False
) -> None: ...
def lowest_rank(comm: MPI.Intracomm, yes: bool) -> int: ...
def confirm(lowest: int) -> None: ...
def together(comm: MPI.Intracomm) -> Deferral: ...
def begin_barrier(team: Team, window: int, slot: BarrierSlot | None, complains: bool) -> Exchange | BarrierSlot: ...

@final
class Exchange:
    def __init__(self, team: Team, window: int, complains: bool, row: Sequence[int] = ...) -> None: ...
    def wait(self) -> int: ...
    def rows(self) -> array[int]: ...
