from collections.abc import Sequence
from typing import Any, final

import numpy as np

@final
class Keys:
    def __init__(self, seeds: Sequence[int], dtype: np.dtype[Any] | None = None) -> None: ...
    @property
    def dtype(self) -> np.dtype[Any] | None: ...
