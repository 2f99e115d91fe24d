from osc_rdma._compiled.handles import Handle
from osc_rdma._data.array.global_array import GlobalArray

ADDRESSES: dict[str, int]
DECLINED: int

def handle_of(array: GlobalArray) -> Handle: ...
def use_adapter(address: int) -> None: ...
