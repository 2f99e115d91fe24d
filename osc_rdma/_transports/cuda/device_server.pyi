from collections.abc import Callable
from typing import Final, final

from osc_rdma._memory.device.streams import Gpu

@final
class ServedMemory:
    key: Final[int]
    def __init__(self, gpu: Gpu, address: int, size: int, bounce: int, bounce_size: int) -> None: ...
    def withdraw(self) -> Callable[[], bool]: ...
