from typing import final

from mpi4py import MPI

from osc_rdma._core.peer_table import PeerTable
from osc_rdma._core.window_memory import WindowMemory
from osc_rdma._core.window_spec import WindowSpec
from osc_rdma._team.shm_collectives import BarrierSlot
from osc_rdma._team.team import Team
from osc_rdma._transports.interface import Transport
from osc_rdma._transports.plan import Plan

@final
class Creation:
    spec: WindowSpec
    failure: Exception | None
    memory: WindowMemory
    plan: Plan
    devices: Transport | None
    offered_file: tuple[int, int] | None
    def __init__(self, comm: MPI.Intracomm, team: Team, spec: WindowSpec | Exception) -> None: ...
    def exchange(self) -> None: ...
    @property
    def comm(self) -> MPI.Intracomm: ...
    @property
    def team(self) -> Team: ...
    @property
    def number(self) -> int: ...
    @property
    def peers(self) -> PeerTable: ...
    @property
    def registered(self) -> Transport | None: ...
    @property
    def seat(self) -> BarrierSlot | None: ...
