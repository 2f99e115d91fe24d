from typing import Final, final

@final
class Allocation:
    size: Final[int]
    address: Final[int]
    def __new__(
        cls, size: int, alignment: int = 64, zeroed: bool = True, for_window: bool = False, private: bool = False
    ) -> Allocation: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def share_with_children(self) -> None: ...
