from typing import Any

from mpi4py import MPI

from osc_rdma._window.epochs import Epochs
from osc_rdma._window.hints import Hints

def create(flavor: int, memory: Any, unit: Any, info: MPI.Info, comm: MPI.Intracomm) -> Epochs: ...
def hints_of(info: MPI.Info) -> Hints: ...
