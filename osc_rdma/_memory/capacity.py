"""Refuse memory that could never be filled. Pages come when they are touched, too late for an error."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator

from osc_rdma._memory.heap import Allocation
from osc_rdma._system import limits

LARGE = 16 << 20  # bytes, from which it is worth looking
_replaced = contextvars.ContextVar("replaced", default=(0, 0))


@contextlib.contextmanager
def replacing(on_host: int, in_cgroup: int) -> Iterator[None]:
    """What is required meanwhile takes the place of so many bytes, which are given up as it is filled."""
    token = _replaced.set((on_host, in_cgroup))
    try:
        yield
    finally:
        _replaced.reset(token)


def require(on_host: int, in_cgroup: int, sparse: bool = False) -> None:
    """Raise MemoryError unless that many bytes are available to this host, and to this process's cgroup.

    `sparse` memory is expected to stay mostly untouched, so it need only be within the limits themselves.
    """
    on_host, in_cgroup = on_host - _replaced.get()[0], in_cgroup - _replaced.get()[1]
    with contextlib.suppress(OSError):  # no descriptor to look with
        for size, limit in [*((in_cgroup, each) for each in limits.of_cgroups()), (on_host, limits.of_host())]:
            if size > (limit.total if sparse else limit.available):
                allowed = f"{limit.name} is {limit.total} bytes, of which {limit.available} are available"
                raise MemoryError(f"{size} bytes are asked for, and {allowed}")


def allocate(size: int, alignment: int = 64, *, private: bool = False) -> Allocation:
    """Zeroed shareable memory for peers to use, or else a MemoryError."""
    if size >= LARGE:
        require(size, size)
    return Allocation(size, alignment, for_window=True, private=private)
