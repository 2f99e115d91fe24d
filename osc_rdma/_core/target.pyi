from typing import final

from mpi4py import MPI

from osc_rdma._core.records import Record
from osc_rdma._core.regions import Regions
from osc_rdma._core.words import Words
from osc_rdma._transports.endpoint import Endpoint

@final
class Target:
    def __init__(
        self,
        rank: int,
        record: Record,
        mapped_at: int | None,
        control: Words,
        route: list[Endpoint],
        regions: Regions | None,
    ) -> None: ...
    def refusal(self, low: int, high: int) -> MPI.Exception: ...
    @property
    def rank(self) -> int: ...
    @property
    def route(self) -> list[Endpoint]: ...
    @property
    def endpoint(self) -> Endpoint | None: ...
    @property
    def mapped_operations(self) -> int: ...
    @property
    def mapped_bytes(self) -> int: ...
