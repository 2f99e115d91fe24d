from collections.abc import Hashable
from typing import Any, NamedTuple, final

import numpy as np
from numpy.typing import ArrayLike, NDArray

from osc_rdma._data.access import Owners
from osc_rdma._data.array.distribution import Distribution
from osc_rdma._data.libraries import Library
from osc_rdma._data.store.delivery import Delivery
from osc_rdma._data.store.forms import Form

class Joined(NamedTuple):
    values: NDArray[Any]
    offsets: NDArray[np.int64]

@final
class Catalogue:
    def __init__(self, ids: Distribution, form: Form, lengths: dict[Hashable, int | None]) -> None: ...
    def __reduce__(self) -> tuple[Any, ...]: ...
    @property
    def ids(self) -> Distribution: ...
    @property
    def form(self) -> Form: ...

@final
class Batch:
    def __new__(
        cls,
        catalogue: Catalogue,
        owners: Owners,
        ids: ArrayLike,
        overlaps: bool,
        library: Library | None = None,
        delivery: Delivery | None = None,
    ) -> Batch: ...
    def test(self) -> bool: ...
    def wait(self) -> Any: ...
    def apart(self) -> list[Any]: ...
