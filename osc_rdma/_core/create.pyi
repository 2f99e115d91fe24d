from typing import Final, final

from mpi4py import MPI

from osc_rdma._core.peer_table import PeerTable
from osc_rdma._core.window_memory import WindowMemory
from osc_rdma._core.window_spec import WindowSpec
from osc_rdma._team.shm_collectives import BarrierSlot
from osc_rdma._team.team import Team
from osc_rdma._transports.interface import Registration, Transport
from osc_rdma._transports.plan import Plan

@final
class Creation:
    spec: WindowSpec
    failure: Exception | None
    memory: WindowMemory
    plan: Plan
    registered: Transport | None
    on_device: Registration | None
    devices: Transport | None
    offered_file: tuple[int, int] | None
    comm: Final[MPI.Intracomm]
    team: Final[Team]
    number: Final[int]
    peers: Final[PeerTable]
    slot: Final[BarrierSlot | None]
    def __init__(self, comm: MPI.Intracomm, team: Team, spec: WindowSpec | Exception) -> None: ...
    def exchange(self) -> None: ...
