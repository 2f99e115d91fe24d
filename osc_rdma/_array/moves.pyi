from collections.abc import Sequence
from typing import final

@final
class Move:
    def __init__(
        self,
        shape: Sequence[int],
        itemsize: int,
        lengths: Sequence[int],
        to: Sequence[int] | int,
        source: Sequence[int] | int,
    ) -> None: ...
