from collections.abc import Sequence
from typing import TypeAlias, final

_Side: TypeAlias = tuple[Sequence[int], Sequence[int]] | int

@final
class Move:
    def __init__(self, itemsize: int, lengths: Sequence[int], to: _Side, source: _Side) -> None: ...
