import enum
from collections.abc import Callable
from typing import Any, final

from osc_rdma._protocol.words import Words
from osc_rdma._system.guard import Guard
from osc_rdma._system.wait import Watch
from osc_rdma._transports.endpoint import Endpoint

class Accumulates(enum.IntEnum):
    IN_PLACE = 0
    FRAGMENTS = 1
    NATIVE = 2

@final
class Peer:
    counters: Words | None
    counter_count: int
    on_device: bool
    regions: Any
    def __init__(self, rank: int, control: Words, endpoint: Endpoint | None, direct: Endpoint | None) -> None: ...
    def set_memory(self, size: int, unit: int, address: int, key: int, mapped_at: int | None) -> None: ...
    @property
    def rank(self) -> int: ...
    @property
    def endpoint(self) -> Endpoint | None: ...
    @property
    def direct(self) -> Endpoint | None: ...
    @property
    def device(self) -> Endpoint | None: ...
    @property
    def mapped_operations(self) -> int: ...
    @property
    def mapped_bytes(self) -> int: ...

@final
class Peers:
    def __init__(
        self,
        rank: int,
        size: int,
        connect: Callable[[int], Peer],
        connect_device: Callable[[int], Endpoint],
        watch: Watch,
        accumulates: Accumulates,
        carried: bool,
        careful: bool,
    ) -> None: ...
    @property
    def rank(self) -> int: ...
    @property
    def touched(self) -> list[Peer]: ...
    @property
    def counter_guard(self) -> Guard: ...
    def close(self) -> None: ...
