from typing import Any, final

from numpy.typing import NDArray

from osc_rdma._data.access import Access
from osc_rdma._data.array.selection import Selection

SWAP_IF_EQUAL: int

@final
class OnDevice: ...

def is_defined(op: int, type: int) -> bool: ...
def start(
    access: Access,
    selection: Selection,
    source: NDArray[Any] | OnDevice | None,
    result: NDArray[Any] | OnDevice | None,
    operator: tuple[int, int] | None = ...,
    compare: NDArray[Any] | None = ...,
) -> int: ...
