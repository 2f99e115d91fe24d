from typing import Any, final

import numpy as np

from osc_rdma._core.domain import Domain

DTYPES: tuple[np.dtype[Any], ...]
OP_NAMES: tuple[str, ...]

@final
class Handle:
    throws: bool
    def __new__(cls, owner: object, domain: Domain | None, client: object) -> Handle: ...
    def check(self) -> None: ...
    @property
    def owner(self) -> Any: ...
    @property
    def ticket(self) -> int: ...

def use_keepers(acquire: int, release: int) -> None: ...
