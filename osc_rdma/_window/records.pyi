import enum
from collections.abc import Iterable
from typing import final, type_check_only

class Home(enum.IntEnum):
    PRIVATE = -1
    DEVICE = -2
    OWN = -3

@type_check_only
class Record:
    size: int
    unit: int
    address: int
    key: int
    home: int
    home_shift: int
    control: int
    control_key: int

@final
class Records:
    @property
    def agreed(self) -> bool: ...
    def of(self, rank: int) -> Record: ...
    def column(self, name: str) -> list[int]: ...
    def set_column(self, name: str, values: Iterable[int]) -> None: ...
