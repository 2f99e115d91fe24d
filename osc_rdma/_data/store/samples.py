"""Find the fields of a sample, and which of their values an array holds in full. This module needs no MPI."""

from __future__ import annotations

import array as stdlib_array
import contextlib
import copyreg
import ctypes
import functools
import pickle
import sys
from collections import deque, namedtuple
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from osc_rdma._data.store.forms import WHOLE, Field, Form
from osc_rdma._data.store.masks import is_masked, stacked, without_default_fill

PICKLING_ERRORS = pickle.PicklingError, TypeError, AttributeError, NotImplementedError
_NUMBERS = {bool, int, float, complex}
_MOST_PADDING = 64  # times the bytes of a list's strings, which NumPy pads to the longest
_SCALARS = *_NUMBERS, np.generic, str, bytes
_BUFFERS = bytearray, memoryview, stdlib_array.array, ctypes.Array
_ONLY_VALUES = *_NUMBERS, *_BUFFERS, np.generic, np.memmap, np.matrix, range


def outline_of(sample: Any) -> Form:
    """Its container and its keys, with None for each field."""
    if isinstance(sample, Mapping):
        return Form(dict, dict.fromkeys(sample))
    if isinstance(sample, tuple):
        container = _portable(sample.__class__) if hasattr(sample, "_fields") else tuple
        return Form(container, dict.fromkeys(range(len(sample))))
    return WHOLE


def field_of(value: Any) -> Field | None:
    if (array := array_of(value)) is None:
        return None
    return Field(array.dtype, array.shape[1:] if array.ndim else None, isinstance(value, _SCALARS), is_masked(array))


def common_field(first: Field | None, second: Field | None) -> Field | None:
    if first == second:
        return first
    if not (first and second and first[:2] == second[:2]):
        return None
    return Field(*first[:2], first.is_scalar and second.is_scalar, first.is_masked or second.is_masked)


def array_of(value: Any) -> NDArray[Any] | None:
    """A plain or masked array of elements of a fixed size; or None, if that would lose part of the value."""
    try:
        return _array_of(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None


@functools.lru_cache
def is_lazy(kind: type) -> bool:
    """An array of h5py, zarr, netCDF or dask, whose pickle would at best name a file. Xarray's have labels besides."""
    has_chunks = hasattr(kind, "chunks") or hasattr(kind, "chunking")
    return has_chunks and hasattr(kind, "dtype") and hasattr(kind, "__array__") and not hasattr(kind, "coords")


def picklable(value: Any) -> Any:
    """The value, with plain containers and arrays in place of those mappings, tuples and buffers that don't pickle."""
    with contextlib.suppress(*PICKLING_ERRORS):
        pickle.dumps(value, 5, buffer_callback=lambda _: None)
        return value
    container, fields = outline_of(value)
    if container is None:
        return value if (array := array_of(value)) is None else array
    return contained(container, fields, [picklable(value[key]) for key in fields])


def contained(container: Any, keys: Iterable[Hashable], values: Iterable[Any]) -> Any:
    if issubclass(container, tuple):
        return tuple.__new__(container, values)
    return container(zip(keys, values, strict=True))


class _StandIn(type):
    """The kind of a named tuple that any process can make again, from its name and its fields."""


@functools.cache
def _stand_in(name: str, fields: tuple[str, ...]) -> type:
    return _StandIn(name, (namedtuple(name, fields, rename=True),), {"__slots__": ()})


def _reduce_stand_in(kind: Any) -> Any:
    return _stand_in, (kind.__name__, kind._fields)


copyreg.pickle(_StandIn, _reduce_stand_in)


@functools.lru_cache
def _portable(kind: Any) -> Any:
    """A named tuple's class; or if other processes can't import that, as with pandas' rows, one with its fields."""
    try:
        pickle.dumps(kind)
    except PICKLING_ERRORS:
        return _stand_in(kind.__name__, kind._fields)
    return kind


def _array_of(value: Any) -> NDArray[Any]:
    if type(value) is np.ndarray:
        array = value
    elif type(value) in _NUMBERS:
        array = np.asarray(value)
    elif isinstance(value, (list, tuple, deque)) and not hasattr(value, "_fields"):
        array = _stacked(value)
    elif (
        value is np.ma.masked
        or type(value) is np.ma.mvoid
        or (type(value) is np.ma.MaskedArray and _is_only_values(value.data))
    ):
        array = without_default_fill(value)
    elif is_lazy(value.__class__):
        array = _array_of(np.asanyarray(value))
    elif _is_only_values(value):
        array = np.asarray(value)
    else:
        raise TypeError("an array would drop part of the value")
    if array.dtype.hasobject or not array.itemsize:
        raise TypeError("the elements have no fixed size")
    return array


def _is_only_values(value: Any) -> bool:
    if isinstance(value, (str, bytes)):  # NumPy takes zeros at the end for padding
        return value[-1:] not in ("\0" if isinstance(value, str) else b"\0",) and not getattr(value, "__dict__", None)
    if isinstance(value, _ONLY_VALUES):
        return True
    if isinstance(value, (np.ndarray, getattr(sys.modules.get("torch"), "Tensor", ()))):
        return not getattr(value, "__dict__", None)  # where a subclass has its unit, say
    return hasattr(type(value), "__dlpack__")


def _stacked(items: Sequence[Any]) -> NDArray[Any]:
    kinds = set(map(type, items))
    if kinds <= _NUMBERS:
        array = np.asarray(items)
        if int not in kinds or array.dtype.kind in "iu" or array.tolist() == list(items):
            return array
    parts = [_array_of(item) for item in items]
    sizes = [part.nbytes for part in parts]
    if len(sizes) * max(sizes) > _MOST_PADDING * sum(sizes) + (1 << 20):
        raise TypeError("an array would be mostly padding")
    array = stacked(parts) if any(map(is_masked, parts)) else np.array(parts)
    for index, part in enumerate(parts):
        if part.dtype != array.dtype and not _holds(array[index, ...], part):
            raise TypeError("no dtype holds all items")
    return array


def _holds(converted: NDArray[Any], part: NDArray[Any]) -> bool:
    if part.dtype.kind in "iu" and converted.dtype.kind in "fc":
        return bool(np.array_equal(converted.astype(object), part.astype(object)))  # Python compares them exactly
    if part.dtype.kind == converted.dtype.kind in "mM":  # a finer unit has a shorter range
        return converted.astype(part.dtype).tobytes() == part.tobytes()
    return part.dtype.kind == converted.dtype.kind or {part.dtype.kind, converted.dtype.kind} <= set("biufc")
