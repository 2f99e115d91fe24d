from typing import final

@final
class ShmCollectives:
    def __init__(self, fd: int, rank: int, size: int) -> None: ...

@final
class BarrierSlot:
    def arrive(self, complains: bool) -> BarrierSlot: ...
    def wait(self) -> int: ...
