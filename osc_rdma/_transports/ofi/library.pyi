from typing import final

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
