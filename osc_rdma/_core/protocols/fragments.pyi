from typing import final

from osc_rdma._transports.endpoint import Endpoint
from osc_rdma._transports.interface import Transport

def pool_for(transport: Transport) -> Pool | None: ...

@final
class Pool:
    def __init__(self, transport: Transport) -> None: ...

@final
class Fragments(Endpoint):
    def __init__(self, inner: Endpoint, pool: Pool) -> None: ...
