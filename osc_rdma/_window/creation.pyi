from typing import Any

from mpi4py import MPI

from osc_rdma._core.domain import Domain
from osc_rdma._window.epochs import Epochs
from osc_rdma._window.hints import Hints

def create(flavor: int, memory: Any, unit: Any, info: MPI.Info, comm: MPI.Intracomm) -> Epochs: ...
def create_domain(
    flavor: int,
    size: int,
    comm: MPI.Intracomm,
    *,
    drains: bool = False,
    is_written: bool = True,
    hides_offsets: bool = False,
) -> Domain: ...
def hints_of(info: MPI.Info) -> Hints: ...
