import enum
from collections.abc import Iterable
from typing import final, type_check_only

class Home(enum.IntEnum):
    HEAP = 0
    PRIVATE = 1
    DEVICE = 2

@type_check_only
class Record:
    size: int
    unit: int
    address: int
    key: int
    rdma_key: int
    home: int
    on_device: bool
    control: int
    control_key: int
    descriptor: int
    inode: int

@final
class PeerTable:
    @property
    def agreed(self) -> bool: ...
    @property
    def any_private(self) -> bool: ...
    @property
    def large(self) -> bool: ...
    @property
    def lacks_comm(self) -> bool: ...
    @property
    def any_device(self) -> bool: ...
    def of(self, rank: int) -> Record: ...
    def column(self, name: str, ranks: Iterable[int] | None = None) -> list[int]: ...
    def set_column(self, name: str, values: Iterable[int]) -> None: ...
