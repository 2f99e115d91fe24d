from typing import final

from osc_rdma._protocol.attachments import Attachments
from osc_rdma._protocol.locks import Locks
from osc_rdma._protocol.peers import Peers
from osc_rdma._window.state import State

@final
class Window:
    closed: str | None
    exported: object
    def __init__(self, peers: Peers, locks: Locks, attachments: Attachments | None, state: State) -> None: ...
    @property
    def peers(self) -> Peers: ...
    @property
    def attachments(self) -> Attachments | None: ...
    @property
    def state(self) -> State: ...
    def finish(self) -> int: ...
