from typing import final

from osc_rdma._transports.endpoint import Endpoint
from osc_rdma._transports.interface import Transport
from osc_rdma._transports.messages.active_messages import ActiveMessages

@final
class NeighbourEndpoint(ActiveMessages):
    def __init__(self, cma: Transport, rank: int, pid: int, messages: Endpoint | None) -> None: ...
