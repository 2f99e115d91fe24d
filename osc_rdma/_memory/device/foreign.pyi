from typing import Final, final

from osc_rdma._memory.device.streams import Gpu

class ForeignBuffer:
    address: Final[int]
    nbytes: Final[int]

@final
class DeviceBuffer(ForeignBuffer):
    gpu: Final[Gpu]

def may_be_on_device(array: object) -> bool: ...
