from collections.abc import Sequence
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from osc_rdma._data.array.distribution import Distribution

@final
class Selection:
    @staticmethod
    def of(
        distribution: Distribution, ranges: Sequence[range], picks: dict[int, NDArray[np.int64]], place: int
    ) -> Selection: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def shape(self) -> tuple[int, ...]: ...

def select(distribution: Distribution, index: Any) -> Selection | None: ...
