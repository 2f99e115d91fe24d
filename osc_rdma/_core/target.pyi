from typing import final

from osc_rdma._core.peer_table import Record
from osc_rdma._core.regions.region_cache import Regions
from osc_rdma._core.sync.remote_counters import RemoteCounters
from osc_rdma._transports.endpoint import Endpoint

@final
class Peer:
    def __init__(
        self,
        rank: int,
        record: Record,
        mapped_at: int | None,
        control: RemoteCounters,
        endpoint: Endpoint | None,
        regions: Regions | None,
        features: frozenset[str],
    ) -> None: ...
    def statistics(self, mapped_by: str) -> list[tuple[str, int, int, int]]: ...
    @property
    def rank(self) -> int: ...
