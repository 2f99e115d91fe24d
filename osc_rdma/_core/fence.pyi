from typing import final

from osc_rdma._core.domain import Domain

@final
class Fences:
    def __init__(self, domain: Domain) -> None: ...
    def cross(self, error: Exception | None = None) -> int: ...
