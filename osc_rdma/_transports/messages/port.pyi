from collections.abc import Callable
from typing import final

@final
class SlotClaim:
    def __init__(self, open_file: Callable[[int, int], int], descriptor: int, inode: int) -> None: ...
    def is_open(self) -> bool: ...
