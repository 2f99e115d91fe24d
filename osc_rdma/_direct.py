"""The memory that this rank exposes by `osc_rdma.direct`, and the descriptors that name it."""

from __future__ import annotations

import enum
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mpi4py import MPI

from osc_rdma._core.regions.attachments import Attachments
from osc_rdma._memory import capacity
from osc_rdma._memory.view import View
from osc_rdma._system.errors import Error

Callback = Callable[[int, int, int], object]  # takes the origin's rank, an offset and a number of bytes

_GAP = 64  # between exposures, so that none continues another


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


class Entry(NamedTuple):
    memory: View
    on_filled: Callback | None = None
    on_read: Callback | None = None


class Registry:
    def __init__(self, attachments: Attachments, rank: int, context: int) -> None:
        self._attachments, self._rank, self._context = attachments, rank, context
        self._lock, self._next_base = threading.Lock(), _GAP
        self.entries: dict[Descriptor, Entry] = {}
        self._attached: set[Descriptor] = set()

    def add(self, entry: Entry, flags: int) -> Descriptor:
        memory = entry.memory
        flags |= (Flag.ON_FILLED if entry.on_filled else 0) | (Flag.ON_READ if entry.on_read else 0)
        with self._lock:
            base, self._next_base = self._next_base, self._next_base + memory.size + _GAP
        descriptor = Descriptor(self._rank, memory.size, self._context, base, int(flags))
        self._attachments.attach(base, memory.address, memory.size, memory)
        self.entries[descriptor] = entry
        self._attached.add(descriptor)
        return descriptor

    def withdraw(self, descriptor: Descriptor) -> bool:
        """Put the memory out of reach, and say if it was not. Its entry stays, for letters that are on their way."""
        try:
            self._attached.remove(descriptor)
        except KeyError:
            return False
        self._attachments.detach(descriptor._base, descriptor.nbytes)
        return True

    def allocate(self, nbytes: int) -> Descriptor:
        block = capacity.allocate(nbytes, private=True)
        return self.add(Entry(View(block.address, nbytes, block)), Flag.ALLOCATED)

    def free(self, descriptor: Descriptor) -> None:
        if not self.withdraw(descriptor):
            raise stale(descriptor)
        del self.entries[descriptor]

    def clear(self) -> None:
        for descriptor in list(self._attached):
            self.withdraw(descriptor)
        self.entries.clear()
