"""Write and read an array's `.npy` file in parallel.

Each rank takes one stretch of the file, a slab at a time, and moves those between the file and their owners by
one-sided transfers. So the file system sees few large requests, whatever the grid.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
from mpi4py import MPI

from osc_rdma._core.collective import require_equal
from osc_rdma._data.array import npy
from osc_rdma._data.array.grids import checked_form
from osc_rdma._data.array.reading import Readable
from osc_rdma._data.array.slabs import slabs
from osc_rdma._system import limits
from osc_rdma._system.errors import Error
from osc_rdma._system.permissions import inherit_access
from osc_rdma._team.agreement import agree, broadcast, gather_values

_T = TypeVar("_T")
_SLAB_BYTES = 8 << 20
_ERROR_CLASSES = {
    errno.ENOENT: MPI.ERR_NO_SUCH_FILE,
    errno.EACCES: MPI.ERR_ACCESS,
    errno.EROFS: MPI.ERR_READ_ONLY,
    errno.ENOSPC: MPI.ERR_NO_SPACE,
    errno.EFBIG: MPI.ERR_NO_SPACE,
    errno.EDQUOT: MPI.ERR_QUOTA,
}


def agreed_path(path: Any, comm: MPI.Intracomm) -> str:
    """Collective."""
    paths = gather_values(comm, agree(comm, lambda: os.fsdecode(path)))
    require_equal("the path", paths)
    return str(paths[0])


def save(array: Readable, path: str, comm: MPI.Intracomm) -> None:
    """Collective. The values go into a new file beside the old, which takes its name only once it is whole."""
    header, action = npy.encode(array.shape, array.dtype), f"save {path}"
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
            for start, slab in _own_slabs(array.shape, array.dtype, comm):
                file.seek(len(header) + start)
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


def load(path: str, comm: MPI.Intracomm, create: Callable[[tuple[int, ...], np.dtype[Any]], _T]) -> _T:
    """Collective: fill the array that `create(shape, dtype)` makes. Its bytes have this machine's order."""
    action = f"load {path}"

    def read_header() -> npy.Header:
        header = npy.read(file)
        checked_form(header.shape, header.dtype)
        return header

    def read(array: Any) -> None:
        order = slice(None, None, -1 if header.is_fortran else 1)
        for start, slab in _own_slabs(header.shape[order], header.dtype, comm):
            values = np.empty([each.stop - each.start for each in slab], header.dtype)
            file.seek(header.size + start)
            if file.readinto(values.reshape(-1).view(np.uint8).data) != values.nbytes:
                raise ValueError("it was truncated while it was being read")
            array[slab[order]] = values.T if header.is_fortran else values

    with contextlib.ExitStack() as stack:
        file = _on_all(comm, action, lambda: stack.enter_context(open(path, "rb")))
        header = _on_all(comm, action, read_header)
        require_equal(f"the header of {path}", gather_values(comm, header))
        array: Any = create(header.shape, header.dtype.newbyteorder("="))
        try:
            _on_all(comm, action, lambda: read(array))
        except MPI.Exception:  # on all ranks
            array.free()
            raise
    return array  # type: ignore[no-any-return]


def _own_slabs(
    shape: tuple[int, ...], dtype: np.dtype[Any], comm: MPI.Intracomm
) -> Iterator[tuple[int, tuple[slice, ...]]]:
    """The slabs that begin in this rank's share of the elements, after the offsets of their bytes."""
    size, start = math.prod(shape), 0
    first, end = (size * rank // comm.size for rank in (comm.rank, comm.rank + 1))
    for *slab, _ in slabs(shape, min(_SLAB_BYTES // dtype.itemsize, -(-size // comm.size))):
        if start >= end:
            return
        if start >= first:
            yield start * dtype.itemsize, tuple(slab)
        start += math.prod(each.stop - each.start for each in slab)


def _on_all(comm: MPI.Intracomm, action: str, step: Callable[[], _T]) -> _T:
    """`agree`, where what is wrong with a file gets one of MPI's classes for files."""

    def run() -> _T:
        try:
            return step()
        except OSError as error:
            cause = f"cannot {action}: {error.strerror or error}{limits.cause(error.errno)}"
            raise Error(_ERROR_CLASSES.get(error.errno or 0, MPI.ERR_IO), cause) from None
        except (ValueError, TypeError) as error:
            raise Error(MPI.ERR_IO, f"cannot {action}: {error}") from None

    return agree(comm, run)
