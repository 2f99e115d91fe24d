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
class Tally: ...

@final
class Counting(Endpoint):
    def __init__(self, peer: Peer, inner: Endpoint | None) -> None: ...

def note_wait(domain: Domain, rank: object, is_flush: bool) -> None: ...
def timed(function: Callable[..., Any], name: str, after: Callable[..., None] | None = None) -> Callable[..., Any]: ...
