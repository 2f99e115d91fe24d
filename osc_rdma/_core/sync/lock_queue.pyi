from typing import final

@final
class Claim:
    def __init__(self, met: dict[object, tuple[int, int]], hurried: bool) -> None: ...
