from typing import Final, final

@final
class Gpu:
    context: Final[int]
    device: Final[int]
    def __init__(self, context: int) -> None: ...

def primary_gpu(ordinal: int) -> Gpu: ...
def current_gpu() -> Gpu | None: ...
