"""Write and read an array's `.npy` file in parallel.

Each rank takes one stretch of the file, a slab at a time, and moves those between the file and their owners by
one-sided transfers. So the file system sees few large requests, whatever the grid.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from mpi4py import MPI

from osc_rdma._core.collective import require_equal
from osc_rdma._data.array import npy
from osc_rdma._data.array.grids import checked_form
from osc_rdma._data.array.reading import Readable
from osc_rdma._data.sources import Storage, file_errors, opened
from osc_rdma._system.permissions import inherit_access
from osc_rdma._team.agreement import agree, broadcast, gather_values

_T = TypeVar("_T")


def agreed_path(path: Any, comm: MPI.Intracomm) -> str:
    """Collective."""
    paths = gather_values(comm, agree(comm, lambda: os.fsdecode(path)))
    require_equal("the path", paths)
    return str(paths[0])


def save(array: Readable, path: str, comm: MPI.Intracomm) -> None:
    """Collective. The values go into a new file beside the old, which takes its name only once it is whole."""
    header, action = npy.encode(array.shape, array.dtype), f"save {path}"
    storage = Storage(array.shape, array.dtype)
    final = _on_all(comm, action, lambda: os.path.realpath(path))
    folder, name = os.path.split(final)
    temporary = broadcast(comm, os.path.join(folder, f".{name[:40]}.{os.urandom(6).hex()}.part"), 0)

    def create() -> None:
        is_old = os.path.exists(final)
        if is_old and not os.path.isfile(final):
            raise ValueError("it exists, and is not a plain file")
        if is_old and not os.access(final, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        with open(temporary, "xb", opener=functools.partial(os.open, mode=0o600 if is_old else 0o666)) as file:
            file.write(header)

    def replace() -> None:
        if os.path.exists(final):
            inherit_access(temporary, final)
        os.replace(temporary, final)

    def write() -> None:
        with open(temporary, "r+b") as file:
            for slab in storage.share(comm.rank, comm.size):
                file.seek(len(header) + storage.offset_of(slab))
                file.write(array.take(slab).reshape(-1).view(np.uint8))
            file.flush()
            os.fsync(file.fileno())

    try:
        _on_all(comm, action, lambda: None if comm.rank else create())
        _on_all(comm, action, write)
        _on_all(comm, action, lambda: None if comm.rank else replace())
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


def load(given: Any, comm: MPI.Intracomm, create: Callable[[tuple[int, ...], np.dtype[Any]], _T]) -> _T:
    """Collective: fill the array that `create(shape, dtype)` makes."""

    def read(array: Any) -> None:
        for slab in source.share(comm.rank, comm.size):
            array[slab] = source.read(slab)

    with opened(given, comm) as source:
        _on_all(comm, f"load {given}", lambda: checked_form(source.shape, source.dtype))
        array: Any = create(source.shape, source.dtype)
        try:
            agree(comm, lambda: read(array))
        except MPI.Exception:  # on all ranks
            array.free()
            raise
    return array  # type: ignore[no-any-return]


def _on_all(comm: MPI.Intracomm, action: str, step: Callable[[], _T]) -> _T:
    return agree(comm, file_errors(action)(step))
