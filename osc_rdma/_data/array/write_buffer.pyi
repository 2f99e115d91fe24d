from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from osc_rdma._data.array.distribution import Distribution
from osc_rdma._data.array.selection import Selection
from osc_rdma._data.ranks import RankOwners

LARGEST_DEFERRED: int

def form_of_element(dtype: np.dtype[Any], kernel: int) -> int: ...

@final
class WriteBuffer:
    def __init__(self, distribution: Distribution, owners: RankOwners) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *details: object) -> None: ...
    def defer(self, selection: Selection, source: NDArray[Any], operator: tuple[int, int] | None) -> bool: ...
    def settle(self) -> int: ...
