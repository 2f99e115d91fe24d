from mpi4py import MPI

from osc_rdma._compiled.handles import Handle

CALLS: tuple[tuple[str, dict[str, int | None]], ...]
ADDRESSES: dict[str, int]
UNNOTIFIED: int

def handle_of(win: MPI.Win) -> Handle: ...
