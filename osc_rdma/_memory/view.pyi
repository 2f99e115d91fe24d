from typing import Final, final

@final
class View:
    address: Final[int]
    size: Final[int]
    owner: Final[object]
    def __new__(cls, address: int, size: int, owner: object, pins: int = 0) -> View: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
