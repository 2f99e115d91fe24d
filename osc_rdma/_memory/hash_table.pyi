from typing import final

@final
class Table:
    @staticmethod
    def create(fd: int, rank: int, sharers: int) -> Table: ...
    @staticmethod
    def open(fd: int, rank: int) -> Table: ...
    @property
    def mark(self) -> int: ...
