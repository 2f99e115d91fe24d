from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from osc_rdma._data.dict.single_keys import Entries

def update(entries: Entries, items: Iterable[tuple[Any, Any]]) -> None: ...
def accumulate(
    entries: Entries, keys: list[Any] | NDArray[Any], values: NDArray[Any], operator: tuple[int, int]
) -> None: ...
def take(
    entries: Entries, keys: list[Any] | NDArray[Any], values: NDArray[Any], found: NDArray[np.bool_]
) -> NDArray[np.int64]: ...
