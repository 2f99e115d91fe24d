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
from osc_rdma._data.libraries import Library, library_of, on_host
from osc_rdma._system.package_lock import locked_methods

if TYPE_CHECKING:
    from osc_rdma._data.access import Owners
    from osc_rdma._data.array.device_block import DeviceBlock
    from osc_rdma._data.array.write_buffer import WriteBuffer

_VALUES = numbers.Number, Sequence, datetime.date, datetime.timedelta


@locked_methods
class Pending:
    """An access that has begun."""

    def __init__(self, access: Access | DeviceBlock, result: Any = None) -> None:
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
        return np.asarray(self._ufunc(np.asarray(self._left), np.asarray(self._right)), dtype)


@locked_methods
class Readable:
    _distribution: Distribution
    _owners: Owners
    _buffer: WriteBuffer | None  # None in a worker
    _library: Library | None = None  # that of its results, unless it is NumPy
    _device: DeviceBlock | None = None  # if this rank's block is on a GPU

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

    def take(self, index: Any, out: Any = None) -> Any:
        """`self[index]`; or with `out`, which must have its shape and dtype, that array filled with it."""
        if self._device and (result := self._gather(self._device, index, out)) is not None:
            return result
        access = self._begin(False)
        result = self._read(access, index, out)
        access.wait()
        return unwrapped(result) if out is None else out

    def take_async(self, index: Any) -> Pending:
        """Begin to read `self[index]`. The method `wait` of the result returns the values."""
        if self._device and (result := self._gather(self._device, index, None)) is not None:
            return Pending(self._device, result)
        access = self._begin(True)
        return Pending(access, self._read(access, index, None))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a GlobalArray can only be copied; `local` is a view of this rank's block")
        return np.asarray(self._on_host().take(...), dtype)

    def __array_function__(self, function: Callable[..., Any], types: Collection[Any], args: Any, kwargs: Any) -> Any:
        """Those that have no bounded form work as on any other sequence, by reading all."""
        if self._library and args and args[0] is self:
            return function(self._on_host(), *args[1:], **kwargs)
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
        if self._device:
            self._device.wait()
        return self._owners.begin(overlaps)

    def _on_host(self) -> Readable:
        """The same array, with NumPy's results."""
        if self._device:
            self._device.wait()
        return Reader(self._distribution, self._owners, self._buffer) if self._library else self

    def _overlaps_own(self, array: Any) -> bool:
        """Whether the array may be a view of this process's block."""
        return False

    def _gather(self, device: DeviceBlock, index: Any, out: Any) -> Any:
        """By one launch, in stream order; or None."""
        library = self._library
        assert library and self._buffer
        if not (out is None or library_of(out) is library) or (picked := device.pick(index)) is None:
            return None
        if out is not None:
            _require_fit(out, picked.shape, self.dtype)
        self._buffer.settle()
        is_direct = out is not None and library.is_packed(out) and not self._overlaps_own(out)
        device.launch(picked, result := out if is_direct else library.empty(picked.shape, self.dtype))
        return result if is_direct or out is None else library.assign(out, result)

    def _read_foreign(self, access: Access, index: Any, out: Any) -> Any:
        """Into another library's array."""
        library = self._library if out is None else library_of(out)
        if library is None:
            raise TypeError(f"out must be an array of NumPy, PyTorch or CuPy, not {type(out).__name__}")
        shape, parts = resolve(self._distribution, index := on_host(index), whole=not library.is_on_gpu)
        if out is not None:
            _require_fit(out, shape, self.dtype)
            if not library.is_on_gpu and out.is_cpu and not (out.is_conj() or out.is_neg()):
                return self._read(access, index, library.to_numpy(out))
            if self._overlaps_own(out) or not (library.is_on_gpu and library.is_packed(out)):
                return library.assign(out, library.from_numpy(np.asarray(self._on_host().take(index))))
        result = library.empty(shape, self.dtype) if out is None else out
        for slab, selection in parts if math.prod(shape) else ():
            start(access, selection, None, library.operand(result[slab], True))
        return result

    def _read(self, access: Access, index: Any, out: Any) -> Any:
        if self._library if out is None else not isinstance(out, np.ndarray):
            return self._read_foreign(access, index, out)
        is_packed = out is None or out.flags.c_contiguous
        shape, parts = resolve(self._distribution, index, whole=is_packed)
        if out is not None:
            _require_fit(out, shape, self.dtype)
            arrays = (each for each in (index if isinstance(index, tuple) else [index]) if isinstance(each, np.ndarray))
            if self._overlaps_own(out) or any(np.may_share_memory(out, each) for each in arrays):
                out[...] = self._on_host().take(index)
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


def _require_fit(out: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    library = None if isinstance(out, np.ndarray) else library_of(out)
    if out.dtype != (library.native(dtype) if library else dtype):
        raise TypeError(f"out has the dtype {out.dtype}, and the array {dtype}")
    if out.shape != shape:
        raise ValueError(f"out has the shape {tuple(out.shape)}, and the index selects {shape}")
    if library is None and not out.flags.writeable:
        raise ValueError("out is read-only")
    if library and getattr(out, "requires_grad", False):
        raise ValueError("out requires a gradient, which the write would bypass")
