from osc_rdma._compiled.handles import Handle
from osc_rdma._data.array.global_array import GlobalArray

ADDRESSES: dict[str, int]
ROW: int

def handle_of(array: GlobalArray) -> Handle: ...
