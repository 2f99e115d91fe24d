from typing import final

from mpi4py import MPI

from osc_rdma._core.peer_table import Record
from osc_rdma._core.regions.region_cache import Regions
from osc_rdma._core.sync.remote_counters import RemoteCounters
from osc_rdma._transports.endpoint import Endpoint

@final
class Target:
    def __init__(
        self,
        rank: int,
        record: Record,
        mapped_at: int | None,
        control: RemoteCounters,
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
