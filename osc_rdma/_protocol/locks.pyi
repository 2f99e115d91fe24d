from typing import final

from osc_rdma._protocol.peers import Peers
from osc_rdma._team.team import Team

@final
class Locks:
    def __init__(self, peers: Peers, team: Team, gated: bool) -> None: ...
