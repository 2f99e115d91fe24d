"""Read an array in slabs: from a `.npy` file, or from anything with `shape`, `dtype` and slices.

The readers of a source divide its slabs, so that each byte is read once. A slab is made of whole chunks, and follows
the order of the source's storage: so a file system sees few large requests, and no chunk is decompressed twice.
"""

from __future__ import annotations

import contextlib
import errno
import math
import operator
import os
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from osc_rdma._core.collective import require_equal
from osc_rdma._data.array import npy
from osc_rdma._data.array.slabs import slabs
from osc_rdma._system import limits
from osc_rdma._system.errors import Error
from osc_rdma._team.agreement import agree, gather_values

Box = tuple[slice, ...]  # a slice with a start and a stop for each axis

_SLAB_BYTES = 8 << 20
_ERROR_CLASSES = {
    errno.ENOENT: MPI.ERR_NO_SUCH_FILE,
    errno.EACCES: MPI.ERR_ACCESS,
    errno.EROFS: MPI.ERR_READ_ONLY,
    errno.ENOSPC: MPI.ERR_NO_SPACE,
    errno.EFBIG: MPI.ERR_NO_SPACE,
    errno.EDQUOT: MPI.ERR_QUOTA,
}


class Storage:
    """How an array lies in a file or a library's object. `dtype` has this machine's byte order."""

    def __init__(
        self, shape: Sequence[int], dtype: np.dtype[Any], chunks: Sequence[int] = (), is_fortran: bool = False
    ) -> None:
        if dtype.hasobject or dtype.subdtype or not dtype.itemsize:
            raise TypeError(f"the elements must have a fixed size, without objects or a shape, not {dtype}")
        self.shape, self.dtype = tuple(map(operator.index, shape)), dtype.newbyteorder("=")
        self.chunks, self.is_fortran = tuple(chunks) or (1,) * len(shape), is_fortran

    def share(self, number: int, count: int) -> Iterator[Box]:
        """The slabs of one of `count` readers or writers. They follow each other in the storage, and none is empty."""
        order = slice(None, None, -1 if self.is_fortran else 1)
        axes = list(zip(self.shape, self.chunks, strict=True))[order]
        grid = [-(-length // chunk) for length, chunk in axes]
        chunks, start = math.prod(grid), 0
        first, end = (chunks * each // count for each in (number, number + 1))
        most = min(_SLAB_BYTES // (math.prod(self.chunks) * self.dtype.itemsize), -(-chunks // count))
        for *slab, _ in slabs(grid, most):
            if start >= end:
                return
            if start >= first:
                pairs = zip(slab, axes, strict=True)
                yield tuple(slice(s.start * chunk, min(s.stop * chunk, length)) for s, (length, chunk) in pairs)[order]
            start += math.prod(lengths_of(slab))

    def offset_of(self, slab: Box) -> int:
        """In bytes, if the storage has no chunks."""
        corner = [each.start for each in slab]
        return self.dtype.itemsize * int(
            np.ravel_multi_index(corner, self.shape, order="F" if self.is_fortran else "C")
        )


class Source(Storage):
    def read(self, slab: Box) -> NDArray[Any]:
        """The values of one slab of a `share`, in any order of axes and of bytes. They may be a view of the source."""
        raise NotImplementedError

    def read_into(self, slab: Box, out: NDArray[Any]) -> None:
        """`out` has the slab's shape, and `dtype`."""
        out[...] = self.read(slab)


class _File(Source):
    def __init__(self, file: BinaryIO, action: str) -> None:
        self._file, self._action, self._header = file, action, npy.read(file)
        np.broadcast_to(np.empty((), self._header.dtype), self._header.shape)  # refuses a shape that no array has
        super().__init__(self._header.shape, self._header.dtype, (), self._header.is_fortran)

    def read(self, slab: Box) -> NDArray[Any]:
        values = np.empty(lengths_of(slab), self._header.dtype, "F" if self.is_fortran else "C")
        self.read_into(slab, values)
        return values

    def read_into(self, slab: Box, out: NDArray[Any]) -> None:
        stored = out.T if self.is_fortran else out
        if not (stored.flags.c_contiguous and out.dtype == self._header.dtype):
            return super().read_into(slab, out)
        with file_errors(self._action):
            self._file.seek(self._header.size + self.offset_of(slab))
            if self._file.readinto(stored.reshape(-1).view(np.uint8).data) != out.nbytes:  # type: ignore[attr-defined]
                raise ValueError("it was truncated while it was being read")


class _Sliced(Source):
    def __init__(self, array: Any) -> None:
        require_sliceable(array, "the source must be the path of a .npy file, or")
        # Slices may have another dtype than the array: netCDF scales packed integers, and PyTorch has its own dtypes.
        dtype = np.asarray(array[(slice(0, 0),) * len(array.shape)]).dtype
        super().__init__(array.shape, dtype, chunks_of(array), is_fortran(array))
        self._array = array

    def read(self, slab: Box) -> NDArray[Any]:
        values = np.asarray(self._array[slab])
        if values.shape != lengths_of(slab) or not np.can_cast(values.dtype, self.dtype):
            raise ValueError(
                f"a slice of the source should have the shape {lengths_of(slab)} and the dtype {self.dtype}, "
                f"and has {values.shape} and {values.dtype}"
            )
        return values


@contextlib.contextmanager
def opened(given: Any, comm: MPI.Intracomm) -> Iterator[Source]:
    """Collective: the same source on all ranks, from a path or from each rank's own object for the same array."""
    path = agreed_path(given, comm)

    def begin() -> Source:
        if path is None:
            return _Sliced(given)
        with file_errors(f"load {path}"):
            return _File(files.enter_context(open(path, "rb")), f"load {path}")

    with contextlib.ExitStack() as files:
        source = agree(comm, begin)
        form = source.shape, source.dtype, source.chunks, "F" if source.is_fortran else "C"
        require_equal("the shape, dtype, chunks and order of the source", gather_values(comm, form))
        yield source


def is_path(given: Any) -> bool:
    return isinstance(given, (str, bytes, os.PathLike))


def agreed_path(given: Any, comm: MPI.Intracomm) -> str | None:
    """Collective. None if it is no path."""
    path = os.fsdecode(given) if is_path(given) else None
    require_equal("the path", gather_values(comm, path))
    return path


def require_sliceable(array: Any, demand: str) -> None:
    if not all(hasattr(array, name) for name in ("shape", "dtype", "__getitem__")) or array.shape is None:
        raise TypeError(f"{demand} have a shape, a dtype and slices, and {type(array).__name__} has not")


def chunks_of(array: Any) -> tuple[int, ...]:
    """As h5py, zarr, netCDF and dask tell them; empty if it has none. Dask lists each chunk along each axis."""
    chunks = array.chunking() if hasattr(array, "chunking") else getattr(array, "chunks", None)
    if not isinstance(chunks, (tuple, list)) or len(chunks) != len(array.shape):
        return ()
    return tuple(int(np.max(each, initial=1)) for each in chunks)


def is_fortran(array: Any) -> bool:
    return isinstance(array, np.ndarray) and bool(array.flags.fnc)


def lengths_of(slab: Sequence[slice]) -> tuple[int, ...]:
    return tuple(each.stop - each.start for each in slab)


@contextlib.contextmanager
def file_errors(action: str) -> Iterator[None]:
    """Give what is wrong with a file one of MPI's classes for files."""
    try:
        yield
    except OSError as error:
        cause = f"cannot {action}: {error.strerror or error}{limits.cause(error.errno)}"
        raise Error(_ERROR_CLASSES.get(error.errno or 0, MPI.ERR_IO), cause) from None
    except (ValueError, TypeError) as error:
        raise Error(MPI.ERR_IO, f"cannot {action}: {error}") from None
