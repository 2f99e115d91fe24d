from typing import final

from mpi4py import MPI

from osc_rdma._core.records import Records
from osc_rdma._core.terms import Terms
from osc_rdma._core.window_memory import WindowMemory
from osc_rdma._team.board import Seat
from osc_rdma._team.team import Team
from osc_rdma._transports.interface import Transport
from osc_rdma._transports.plan import Plan

@final
class Creation:
    terms: Terms
    failure: Exception | None
    memory: WindowMemory
    plan: Plan
    devices: Transport | None
    offered_file: tuple[int, int] | None
    def __init__(self, comm: MPI.Intracomm, team: Team, terms: Terms | Exception) -> None: ...
    def exchange(self) -> None: ...
    @property
    def comm(self) -> MPI.Intracomm: ...
    @property
    def team(self) -> Team: ...
    @property
    def number(self) -> int: ...
    @property
    def records(self) -> Records: ...
    @property
    def registered(self) -> Transport | None: ...
    @property
    def seat(self) -> Seat | None: ...
