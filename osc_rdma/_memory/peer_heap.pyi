from collections.abc import Callable
from typing import final

from osc_rdma._memory.files import Mapping

@final
class PeerSegment(Mapping):
    @property
    def shift(self) -> int: ...

@final
class PeerHeap:
    def __init__(self, open_file: Callable[[int, int], int], descriptor: int, inode: int) -> None: ...
    def segment_at(self, address: int) -> PeerSegment | None: ...
    def open_at(self, address: int) -> tuple[int, int]: ...
