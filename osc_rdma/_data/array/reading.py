"""The calls that read an array, which a rank's `GlobalArray` and a worker's reader share. This module needs no MPI."""

from __future__ import annotations

import datetime
import math
import numbers
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike, NDArray

from osc_rdma._data.access import Access
from osc_rdma._data.array.distribution import Distribution
from osc_rdma._data.array.functions import bounded_form
from osc_rdma._data.array.indexing import resolve
from osc_rdma._data.array.selection_transfers import start
from osc_rdma._system.package_lock import locked_methods

if TYPE_CHECKING:
    from osc_rdma._data.access import Owners
    from osc_rdma._data.array.write_buffer import WriteBuffer

_VALUES = numbers.Number, Sequence, datetime.date, datetime.timedelta


@locked_methods
class Pending:
    """An access that has begun."""

    def __init__(self, access: Access, result: NDArray[Any] | None = None) -> None:
        self._access, self._result = access, result
        access.push()

    def test(self) -> bool:
        """Whether `wait` would return at once."""
        return self._access.test()

    def wait(self) -> Any:
        """Return once it is complete, with the values if it reads."""
        self._access.wait()
        return None if self._result is None else unwrapped(self._result)


class Equality:
    """Of two spread arrays. Its truth is whether they are one object; as an array or an index, it is NumPy's result."""

    def __init__(self, ufunc: np.ufunc, left: Readable, right: Readable) -> None:
        self._ufunc, self._left, self._right = ufunc, left, right

    def __bool__(self) -> bool:
        return (self._left is self._right) == (self._ufunc is np.equal)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self._ufunc(self._left.take(...), self._right.take(...)), dtype)


@locked_methods
class Readable:
    _distribution: Distribution
    _owners: Owners
    _buffer: WriteBuffer | None  # None in a worker

    @property
    def shape(self) -> tuple[int, ...]:
        return self._distribution.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._distribution.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def take(self, index: Any, out: NDArray[Any] | None = None) -> Any:
        """`self[index]`; or with `out`, which must have its shape and dtype, that array filled with it."""
        access = self._begin(False)
        result = self._read(access, index, out)
        access.wait()
        return unwrapped(result) if out is None else out

    def take_async(self, index: Any) -> Pending:
        """Begin to read `self[index]`. The method `wait` of the result returns the values."""
        access = self._begin(True)
        return Pending(access, self._read(access, index, None))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a GlobalArray can only be copied; `local` is a view of this rank's block")
        return np.asarray(self.take(...), dtype)

    def __array_function__(self, function: Callable[..., Any], types: Collection[Any], args: Any, kwargs: Any) -> Any:
        """Those that have no bounded form work as on any other sequence, by reading all."""
        if (args[0] if args else kwargs.get("a")) is self and (bounded := bounded_form(function, self)):
            return bounded(*args, **kwargs)
        others = [each for each in types if not issubclass(each, Readable)]
        if any(each.__array_function__ is not np.ndarray.__array_function__ for each in others):
            return NotImplemented
        return np.empty(0).__array_function__(function, (), args, kwargs)

    def __eq__(self, other: object, ufunc: np.ufunc = np.equal) -> Any:
        """Comparing with values would read all, so it is refused. But lists and weak containers find arrays by `==`."""
        if isinstance(other, Readable):
            return Equality(ufunc, self, other)
        return self.__lt__(other) if isinstance(other, _VALUES) or hasattr(other, "__array__") else NotImplemented

    def __ne__(self, other: object) -> Any:
        return self.__eq__(other, np.not_equal)

    def __lt__(self, other: object) -> NoReturn:
        raise TypeError("a GlobalArray cannot be compared: compare `a.local`, or `a[:]`, which reads all of it")

    __le__ = __gt__ = __ge__ = __lt__
    __hash__ = object.__hash__

    def _begin(self, overlaps: bool) -> Access:
        """An access that follows the writes of a batch."""
        if self._buffer:
            self._buffer.settle()
        return self._owners.begin(overlaps)

    def _overlaps_own(self, array: NDArray[Any]) -> bool:
        """Whether the array may be a view of this process's block."""
        return False

    def _read(self, access: Access, index: Any, out: NDArray[Any] | None) -> NDArray[Any]:
        if out is not None and not isinstance(out, np.ndarray):
            raise TypeError(f"out must be a NumPy array, not {type(out).__name__}")
        is_packed = out is None or out.flags.c_contiguous
        shape, parts = resolve(self._distribution, index, whole=is_packed)
        if out is not None:
            _require_fit(out, shape, self.dtype)
            arrays = (each for each in (index if isinstance(index, tuple) else [index]) if isinstance(each, np.ndarray))
            if self._overlaps_own(out) or any(np.may_share_memory(out, each) for each in arrays):
                out[...] = self.take(index)
                return out
        result = np.empty(shape, self.dtype) if out is None else np.asarray(out)
        for slab, selection in parts:
            if is_packed:
                start(access, selection, None, result[slab])
                continue
            start(access, selection, None, packed := np.empty_like(result[slab], order="C"))
            access.wait()
            result[slab] = packed
        return result


class Reader(Readable):
    """What `GlobalArray.reader` returns. A worker process can use it too: after a fork, or pickled."""

    def __init__(self, distribution: Distribution, owners: Owners, buffer: WriteBuffer | None = None) -> None:
        self._distribution, self._owners, self._buffer = distribution, owners, buffer

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader, (self._distribution, self._owners)

    def __getitem__(self, index: Any) -> Any:
        return self.take(index)

    def __getitems__(self, rows: Any) -> list[Any]:
        """The rows, read as one batch. PyTorch's `DataLoader` calls this."""
        return list(self.take(np.asarray(rows) if len(rows) else rows))

    def __repr__(self) -> str:
        return f"<reader of a GlobalArray shape={self.shape} dtype={self.dtype}>"


def unwrapped(result: NDArray[Any]) -> Any:
    return result if result.ndim else result[()]


def _require_fit(out: NDArray[Any], shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if out.dtype != dtype:
        raise TypeError(f"out has the dtype {out.dtype}, and the array {dtype}")
    if out.shape != shape:
        raise ValueError(f"out has the shape {out.shape}, and the index selects {shape}")
    if not out.flags.writeable:
        raise ValueError("out is read-only")
