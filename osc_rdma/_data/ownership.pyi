from typing import Any, final

import numpy as np
from numpy.typing import ArrayLike, NDArray

@final
class Borders:
    def __init__(self, starts: ArrayLike) -> None: ...
    def __reduce__(self) -> tuple[Any, ...]: ...
    @property
    def starts(self) -> NDArray[np.int64]: ...

@final
class Tally: ...
