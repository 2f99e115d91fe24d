from typing import final

from osc_rdma._transports.endpoint import Endpoint
from osc_rdma._transports.interface import Transport

def probe(pid: int, address: int, nonce: int) -> None: ...

@final
class CrossMemoryEndpoint(Endpoint):
    def __init__(self, transport: Transport, rank: int, pid: int) -> None: ...
