from collections.abc import Callable
from typing import Any, final

from osc_rdma._core.domain import Domain
from osc_rdma._core.target import Peer
from osc_rdma._diagnosis.sites import Site
from osc_rdma._transports.endpoint import Endpoint

lines: dict[tuple[Site, str], Tally]
peers: dict[int, Tally]
events: list[tuple[str, Site, int, int, int, int]]

@final
class Tally:
    @property
    def calls(self) -> int: ...
    @property
    def bytes(self) -> int: ...
    @property
    def nanoseconds(self) -> int: ...
    @property
    def unshared(self) -> int: ...
    @property
    def lone_flushes(self) -> int: ...

@final
class Counting(Endpoint):
    def __init__(self, peer: Peer, inner: Endpoint | None) -> None: ...

def note_peer(domain: Domain, rank: object) -> None: ...
def note_flush(domain: Domain, rank: object) -> None: ...
def timed(function: Callable[..., Any], name: str, after: Callable[..., None] | None = None) -> Callable[..., Any]: ...
