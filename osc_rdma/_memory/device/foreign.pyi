from typing import Final, final

from osc_rdma._memory.device.streams import Gpu

@final
class DeviceBuffer:
    address: Final[int]
    nbytes: Final[int]
    gpu: Final[Gpu]

def may_be_on_device(array: object) -> bool: ...
