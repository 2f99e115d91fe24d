from typing import final

from osc_rdma._system.wait import Progress
from osc_rdma._transports.endpoint import Endpoint

def control_size(ranks: int) -> int: ...
def anchor_offset() -> int: ...
def pins_offset() -> int: ...

@final
class RemoteCounters:
    def __init__(
        self, mapped: int, endpoint: Endpoint | None, address: int, key: int, progress: Progress, owner: object
    ) -> None: ...
