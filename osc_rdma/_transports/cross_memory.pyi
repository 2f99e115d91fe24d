from typing import final

from osc_rdma._transports.endpoint import Endpoint

def probe(pid: int, address: int, nonce: int) -> None: ...

@final
class CrossMemoryEndpoint(Endpoint):
    def __init__(self, rank: int, pid: int) -> None: ...
