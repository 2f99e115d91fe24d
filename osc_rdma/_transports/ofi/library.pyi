from collections.abc import Callable
from typing import TypeVar, final

_T = TypeVar("_T")

def load(name: str) -> str: ...
def offers(provider: str, source: str | None) -> list[Offer]: ...

@final
class Offer:
    provider: str
    fabric: str
    device: str
    def with_domain(self, step: Callable[[], _T]) -> _T: ...
    def with_shorter_queues(self, step: Callable[[], _T]) -> _T | None: ...
