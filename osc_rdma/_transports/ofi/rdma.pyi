from typing import final

from osc_rdma._system.wait import Progress
from osc_rdma._transports.interface import Transport
from osc_rdma._transports.messages.active_messages import ActiveMessages
from osc_rdma._transports.messages.link import Link
from osc_rdma._transports.ofi.fabric import Port

@final
class Connection:
    def __init__(self, port: Port, identity: int, address: bytes, secret: bytes) -> None: ...
    def link(self, lane: int) -> Link: ...
    def failure(self) -> str | None: ...

@final
class RdmaEndpoint(ActiveMessages):
    def __init__(self, transport: Transport, rank: int, connection: Connection) -> None: ...
    def try_out(self, patience: Progress, address: int, key: int, rdma_key: int) -> bytes: ...
