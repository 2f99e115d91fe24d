from typing import final

from osc_rdma._memory.registration import Registrations
from osc_rdma._protocol.peers import Peers

ON_DEVICE: int

@final
class Held: ...

@final
class Attachments:
    def __init__(
        self, peers: Peers, anchor: int, registrations: Registrations | None, private_allowed: bool
    ) -> None: ...
    def attach(self, base: int, address: int, size: int, flags: int, owner: object) -> int: ...
    def detach(self, base: int, size: int) -> int: ...
