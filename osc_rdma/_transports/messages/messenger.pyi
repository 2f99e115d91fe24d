from collections.abc import Callable
from typing import final

from osc_rdma._system.wait import Watch
from osc_rdma._transports.endpoint import Endpoint
from osc_rdma._transports.messages.link import Link

@final
class Messenger(Endpoint):
    def __init__(
        self, name: str, rank: int, watch: Watch, connect: Callable[[int], Link], lanes: int, may_pull: bool = False
    ) -> None: ...
