"""Fill an array from a source, and write it to a `.npy` file or a library's array, in parallel.

Each rank takes one stretch of the storage, a slab at a time, and moves those between there and their owners by
one-sided transfers. So the file system sees few large requests, and each chunk has one writer, whatever the grid.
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
from numpy.typing import NDArray

from osc_rdma._data.array import npy
from osc_rdma._data.sources import (
    Box,
    Source,
    Storage,
    agreed_path,
    chunks_of,
    file_errors,
    is_fortran,
    require_sliceable,
)
from osc_rdma._system.permissions import inherit_access
from osc_rdma._team.agreement import agree, broadcast, gather_values

_T = TypeVar("_T")


def write(array: Any, target: Any, comm: MPI.Intracomm) -> None:
    """Collective. `array` has a shape, a dtype and slices."""
    path = agreed_path(target, comm)
    _write_slabs(array, target, comm) if path is None else _save(array, path, comm)


def _save(array: Any, path: str, comm: MPI.Intracomm) -> None:
    """The values go into a new file beside the old, which takes its name only once it is whole."""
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

    def write_share() -> None:
        with open(temporary, "r+b") as file:
            for slab in storage.share(comm.rank, comm.size):
                file.seek(len(header) + storage.offset_of(slab))
                file.write(array[slab].reshape(-1).view(np.uint8))
            file.flush()
            os.fsync(file.fileno())

    try:
        _on_all(comm, action, lambda: None if comm.rank else create())
        _on_all(comm, action, write_share)
        _on_all(comm, action, lambda: None if comm.rank else replace())
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


def _write_slabs(array: Any, target: Any, comm: MPI.Intracomm) -> None:
    """The ranks whose targets have the same location divide the work."""

    def describe() -> tuple[str, tuple[int, ...]] | None:
        if target is None:
            return None
        require_sliceable(target, "the target must be a path or None, or")
        shape = tuple(target.shape)
        if hasattr(target, "get_dims") and len(shape) == len(array.shape):  # netCDF's unlimited axes grow when written
            axes = zip(target.get_dims(), array.shape, strict=True)
            shape = tuple(max(len(axis), needed * axis.isunlimited()) for axis, needed in axes)
        if shape != array.shape:
            raise ValueError(f"the target has the shape {tuple(target.shape)}, and needs {array.shape}")
        return _location_of(target), getattr(target, "shards", None) or chunks_of(target)  # a shard is one file

    def write_share() -> None:
        if own is None:
            return
        location, chunks = own
        writers = [rank for rank, each in enumerate(forms) if each == own] if location else [comm.rank]
        if len(writers) > 1 and getattr(getattr(target, "file", None), "driver", "mpio") != "mpio":
            raise ValueError("without the driver 'mpio', only one rank may write an HDF5 file: give None on the others")
        storage = Storage(array.shape, array.dtype, chunks, is_fortran(target))
        for slab in storage.share(writers.index(comm.rank), len(writers)):
            target[slab] = array[slab]

    forms = gather_values(comm, own := agree(comm, describe))
    if forms.values == [None]:
        raise ValueError("the target is None on all ranks")
    agree(comm, write_share)


def _location_of(target: Any) -> str:
    """The name of a zarr or HDF5 array that other processes may have open too. Empty for any other target."""
    if hasattr(target, "store_path"):
        return "" if "memory" in (location := str(target.store_path)).partition("://")[0].lower() else location
    file = getattr(target, "file", None)
    return "" if getattr(file, "driver", "core") in ("core", "fileobj") else f"{target.file.filename}:{target.name}"


def fill(array: Any, source: Source, comm: MPI.Intracomm, own: tuple[Box, NDArray[Any]] | None) -> None:
    """This rank's share. `own` has its block and the view of that, into which a slab is read if it lies there."""
    for slab in source.share(comm.rank, comm.size):
        pairs = list(zip(slab, own[0], strict=True)) if own else []
        if own and all(block.start <= each.start and each.stop <= block.stop for each, block in pairs):
            source.read_into(slab, own[1][tuple(slice(s.start - b.start, s.stop - b.start) for s, b in pairs)])
        else:
            array[slab] = source.read(slab)


def _on_all(comm: MPI.Intracomm, action: str, step: Callable[[], _T]) -> _T:
    return agree(comm, file_errors(action)(step))
