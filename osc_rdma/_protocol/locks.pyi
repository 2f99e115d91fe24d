import threading
from typing import final

from osc_rdma._protocol.peers import Peers

class Finisher(threading.Thread):
    avoids_mpi: bool

@final
class Locks:
    def __init__(self, peers: Peers, may_use_threads: bool) -> None: ...
