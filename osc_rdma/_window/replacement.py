"""The names that `install` replaces in mpi4py.MPI."""

from __future__ import annotations

from mpi4py import MPI

from osc_rdma._memory import capacity
from osc_rdma._memory.heap import Allocation
from osc_rdma._system.errors import Error
from osc_rdma._window import hints
from osc_rdma._window.win import Win

_native_free = MPI.Free_mem
_allocations: dict[int, Allocation] = {}  # as in MPI, the memory outlives its buffer object


def Alloc_mem(size: int, info: MPI.Info = MPI.INFO_NULL) -> MPI.buffer:
    """Allocate memory that ranks of this host map when it is given to `Create` or `Attach`."""
    alignment = hints.alignment(hints.given(info))
    if size < 0:
        raise Error(MPI.ERR_ARG, f"Alloc_mem: the size {size} is negative")
    try:
        block = capacity.allocate(size, alignment)
    except MemoryError as error:
        raise Error(MPI.ERR_NO_MEM, f"Alloc_mem: {error}") from None
    _allocations[block.address] = block
    return MPI.buffer.frombuffer(block)


def Free_mem(mem: MPI.buffer) -> None:
    """Free memory from `Alloc_mem`."""
    if _allocations.pop(MPI.Get_address(mem), None) is None:
        _native_free(mem)
    elif isinstance(mem, MPI.buffer):
        mem.release()


def replace() -> None:
    if MPI.Win is not Win:
        vars(MPI).update(Win=Win, WIN_NULL=Win(), Alloc_mem=Alloc_mem, Free_mem=Free_mem)
