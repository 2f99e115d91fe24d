from collections.abc import Sequence
from typing import Final, final

from osc_rdma._memory.heap import Allocation
from osc_rdma._memory.peer_heap import PeerSegment
from osc_rdma._memory.view import View
from osc_rdma._transports.interface import Registration, Role, Transport

@final
class WindowMemory:
    maps_peers: bool
    registrations: Final[dict[Role, Registration]]
    view: Final[View]
    on_device: Final[bool]
    control: Final[Allocation]
    parts: Final[Sequence[int]]
    segments: Final[set[PeerSegment]]
    views: Final[dict[int, View]]
    def __init__(self, view: View, ranks: int, parts: Sequence[int] = ...) -> None: ...
    def register(self, transport: Transport, dynamic: bool) -> None: ...
