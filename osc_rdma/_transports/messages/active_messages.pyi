from collections.abc import Callable

from typing_extensions import disjoint_base

from osc_rdma._transports.endpoint import Endpoint
from osc_rdma._transports.interface import Transport
from osc_rdma._transports.messages.link import Link

@disjoint_base
class ActiveMessages(Endpoint):
    def __init__(self, transport: Transport, rank: int, dial: Callable[[int], Link], lanes: int) -> None: ...
