from typing import final

from osc_rdma._core.domain import Domain
from osc_rdma._data.libraries import Library

@final
class StorePages:
    def __init__(self, domain: Domain) -> None: ...
    def delivery(self, library: Library) -> Delivery: ...
    def close(self) -> None: ...

@final
class Delivery:
    def __init__(self, pages: StorePages, library: Library) -> None: ...
