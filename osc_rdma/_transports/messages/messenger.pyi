from collections.abc import Callable

from typing_extensions import disjoint_base

from osc_rdma._system.wait import Watch
from osc_rdma._transports.endpoint import Endpoint
from osc_rdma._transports.messages.link import Link

@disjoint_base
class Messenger(Endpoint):
    def __init__(self, name: str, rank: int, watch: Watch, connect: Callable[[int], Link], lanes: int) -> None: ...
