"""The names that `install` replaces in mpi4py.MPI."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from osc_rdma._memory import capacity
from osc_rdma._memory.heap import Allocation
from osc_rdma._system import roll_call
from osc_rdma._system.errors import Error
from osc_rdma._system.package_lock import locked
from osc_rdma._window import handles, hints, methods, win
from osc_rdma._window.arguments import c_size

_native_free = MPI.Free_mem
_allocations: dict[int, Allocation] = {}  # as in MPI, the memory outlives its buffer object


class Win(win.Win):
    """`MPI.Win`. A window is osc_rdma's where all of its processes are known to have that, and otherwise native."""

    __slots__ = ()
    _peers_may_be_native = True


methods.repeat_in(Win)


@locked
def Alloc_mem(size: int, info: MPI.Info = MPI.INFO_NULL) -> MPI.buffer:
    """Allocate memory that ranks of this host map when it is given to `Create` or `Attach`."""
    size = c_size(size)
    alignment = hints.alignment(hints.given(info))
    if size < 0:
        raise Error(MPI.ERR_ARG, f"Alloc_mem: the size {size} is negative")
    try:
        block = capacity.allocate(size, alignment, private=True)
    except MemoryError as error:
        raise Error(MPI.ERR_NO_MEM, f"Alloc_mem: {error}") from None
    _allocations[block.address] = block
    return MPI.buffer.frombuffer(block)


def Free_mem(mem: MPI.buffer) -> None:
    """Free memory from `Alloc_mem`."""
    if _allocations.pop(MPI.buffer.frombuffer(mem, readonly=True).address, None) is None:
        _native_free(mem)
    elif isinstance(mem, MPI.buffer):
        mem.release()


def _warning_of_handles(native: Callable[[Any], int]) -> Callable[[Any], int]:
    """For the functions by which ctypes and CFFI code get at a handle. In a window of ours they find the null one."""

    @functools.wraps(native)
    def function(arg: Any) -> int:
        if win.is_ours(arg):
            handles.warn_of_handle(stacklevel=2)
        return native(arg)

    return function


def followed_by(step: Callable[[Any], object], native: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(native)
    def function(*args: Any, **kwargs: Any) -> Any:
        step(result := native(*args, **kwargs))
        return result

    return function


def replace() -> None:
    if MPI.Win is not Win:
        vars(MPI).update(Win=Win, WIN_NULL=Win(), Alloc_mem=Alloc_mem, Free_mem=Free_mem)
        vars(MPI).update({name: _warning_of_handles(getattr(MPI, name)) for name in ("_handleof", "_addressof")})
        for name in ("Init", "Init_thread"):
            setattr(MPI, name, followed_by(lambda level: roll_call.enrol(), getattr(MPI, name)))
