from typing import final

from osc_rdma._core.domain import Domain
from osc_rdma._data.access import Access

@final
class RankOwners:
    def __init__(self, domain: Domain) -> None: ...
    def begin(self, overlaps: bool = ...) -> Access: ...
    @property
    def domain(self) -> Domain: ...
