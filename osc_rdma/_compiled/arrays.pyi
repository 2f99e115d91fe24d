from osc_rdma._array.global_array import GlobalArray
from osc_rdma._compiled.handles import Handle

ADDRESSES: dict[str, int]
ROW: int

def handle_of(array: GlobalArray) -> Handle: ...
