from typing import final

@final
class Board:
    def __init__(self, fd: int, rank: int, size: int) -> None: ...

@final
class Seat:
    def cast(self, complains: bool) -> Seat: ...
    def wait(self) -> int: ...
