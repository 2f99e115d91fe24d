from array import array
from collections.abc import Sequence
from typing import final

from mpi4py import MPI

from osc_rdma._transports.team import Team

DEVICE_TAG: int

def gather(team: Team, comm: MPI.Intracomm, row: Sequence[int]) -> array[int]: ...

@final
class Agreement:
    def __init__(self, team: Team, window: int, complains: bool) -> None: ...
