"""How exposed memory is named, and how buffers are read as bytes."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any

from mpi4py import MPI

from osc_rdma._memory.device.arrays import may_be_on_device
from osc_rdma._memory.view import View
from osc_rdma._system.errors import Error
from osc_rdma._window import arguments


class Flag(enum.IntEnum):
    READONLY = 1
    ON_FILLED = 2  # the owner wants to hear of puts
    ON_READ = 4
    ALLOCATED = 8


@dataclass(frozen=True)
class Descriptor:
    """Names `nbytes` bytes that `rank` has exposed. It can be pickled, compared and hashed."""

    __module__ = "osc_rdma.direct"

    rank: int
    nbytes: int
    _context: int = field(repr=False)
    _base: int = field(repr=False)  # a displacement that no other exposure of the rank ever has
    _flags: int = field(repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Descriptor, (self.rank, self.nbytes, self._context, self._base, self._flags)


def stale(descriptor: Descriptor) -> Error:
    cause = f"rank {descriptor.rank} no longer exposes its {descriptor.nbytes} bytes"
    return Error(MPI.ERR_RMA_RANGE, f"the descriptor is stale: {cause}")


def bytes_of(buffer: Any, writable: bool) -> tuple[View, bool]:
    """A view that holds the buffer's memory, and whether that is read-only."""
    if buffer is None or may_be_on_device(buffer):
        raise TypeError(f"a buffer in host memory is required, not {type(buffer).__name__}")
    try:
        return arguments.view_of(buffer), False
    except (BufferError, ValueError):
        if writable:
            raise
    held = MPI.buffer.frombuffer(buffer, readonly=True)
    return View(held.address, held.nbytes, held), True
