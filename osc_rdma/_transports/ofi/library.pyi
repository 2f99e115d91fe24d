from collections.abc import Callable
from typing import TypeVar, final

_T = TypeVar("_T")

@final
class Library:
    path: str
    version: tuple[int, int]
    def __init__(self, name: str) -> None: ...
    def offers(self, provider: str, source: str | None = None) -> list[Offer]: ...
    def connected_offers(self, provider: str) -> list[Offer]: ...

@final
class Offer:
    provider: str
    fabric: str
    device: str
    delivers: bool
    def with_domain(self, step: Callable[[], _T]) -> _T: ...
