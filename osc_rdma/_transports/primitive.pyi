from typing import final

from osc_rdma._transports.carrier import Mover
from osc_rdma._transports.endpoint import Endpoint

@final
class PrimitiveEndpoint(Endpoint):
    def __init__(self, rank: int, carrier: Mover) -> None: ...
