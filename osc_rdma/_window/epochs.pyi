from typing import final

from mpi4py import MPI

from osc_rdma._core.domain import Domain
from osc_rdma._core.notify import Counters
from osc_rdma._window.hints import Hints

@final
class Epochs:
    exported: object
    hints: Hints
    name: str
    stand_in: MPI.Win | None
    def __init__(self, domain: Domain, hints: Hints) -> None: ...
    def set_hints(self, hints: Hints) -> None: ...
    def counters(self) -> Counters: ...
    def check_free(self) -> None: ...
    def discard(self) -> None: ...
    @property
    def domain(self) -> Domain: ...
