from typing import final

from osc_rdma._core.domain import Domain
from osc_rdma._core.target import Peer
from osc_rdma._diagnosis.races.reports import Races
from osc_rdma._transports.endpoint import Endpoint

@final
class Scope:
    def __init__(self, domain: Domain, ledgers: Domain, races: Races) -> None: ...
    def for_peer(self, peer: Peer) -> Endpoint: ...
    def close(self) -> None: ...
