from typing import final

from typing_extensions import disjoint_base

@disjoint_base
class BarrierSlot:
    def arrive(self, complains: bool) -> BarrierSlot: ...
    def wait(self) -> int: ...

@final
class ShmCollectives(BarrierSlot):
    def __init__(self, fd: int, rank: int, size: int) -> None: ...
