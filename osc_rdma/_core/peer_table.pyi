import enum
from collections.abc import Iterable
from typing import Final, final, type_check_only

class Home(enum.IntEnum):
    HEAP = 0
    PRIVATE = 1
    DEVICE = 2

@type_check_only
class Record:
    size: int
    unit: int
    address: int
    home: int
    on_device: bool
    control: int
    control_key: int
    descriptor: int
    inode: int

@final
class PeerTable:
    agreed: Final[bool]
    any_private: Final[bool]
    large: Final[bool]
    lacks_comm: Final[bool]
    any_device: Final[bool]
    def of(self, rank: int) -> Record: ...
    def column(self, name: str, ranks: Iterable[int] | None = None) -> list[int]: ...
