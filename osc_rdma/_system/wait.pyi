from collections.abc import Callable
from typing import TypeVar

from typing_extensions import disjoint_base

_T = TypeVar("_T")

@disjoint_base
class Progress:
    oversubscribed: bool
    native_windows: int
    def drive(self) -> None: ...
    def poll(self) -> None: ...
    def unreachable(self, rank: int, error: Exception) -> Exception: ...
    def check(self, rank: int, seconds: float) -> None: ...

def until(condition: Callable[[], _T | None], progress: Progress, rank: int = ...) -> _T: ...
