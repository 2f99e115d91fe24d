from typing import final

from osc_rdma._protocol.peers import Peers

@final
class Fences:
    def __init__(self, peers: Peers) -> None: ...
