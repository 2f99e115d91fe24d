from typing import final

from osc_rdma._memory.peer_heap import PeerHeap

@final
class Regions:
    def __init__(self, anchor: int, heap: PeerHeap | None, by_gets: bool, drains: bool) -> None: ...
    def forget(self) -> None: ...
