from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from osc_rdma._core.domain import Domain
from osc_rdma._transports.endpoint import Completion

SWAP_IF_EQUAL: int

def is_defined(op: int, type: int) -> bool: ...

@final
class Rows:
    def __init__(self, domain: Domain, starts: NDArray[np.int64], unit: int) -> None: ...
    def begin(
        self,
        where: int | NDArray[np.int64],
        length: int,
        source: NDArray[Any] | None,
        result: NDArray[Any] | None,
        operator: tuple[int, int] | None = None,
        compare: NDArray[Any] | None = None,
        completion: Completion | None = None,
    ) -> None: ...
