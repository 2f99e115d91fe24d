"""Take a sample apart into arrays. What an array would not hold in full is refused. This module needs no MPI."""

from __future__ import annotations

import array as stdlib_array
import copyreg
import functools
import pickle
from collections import namedtuple
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from osc_rdma._data.store.masks import is_masked, stacked, without_default_fill

_NUMBERS = {bool, int, float, complex}
_ONLY_VALUES = *_NUMBERS, np.generic, np.memmap, np.matrix, range, bytearray, memoryview, stdlib_array.array


def taken_apart(sample: Any) -> tuple[type | None, dict[Hashable, NDArray[Any]]]:
    """Its container, and its fields."""
    if isinstance(sample, Mapping):
        return dict, {key: _array_of(value) for key, value in sample.items()}
    if isinstance(sample, tuple):
        container = _portable(sample.__class__) if hasattr(sample, "_fields") else tuple
        return container, dict(enumerate(map(_array_of, sample)))
    return None, {0: _array_of(sample)}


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
    except (pickle.PicklingError, AttributeError):
        return _stand_in(kind.__name__, kind._fields)
    return kind


def _array_of(value: Any) -> NDArray[Any]:
    if type(value) is np.ndarray:
        array = value
    elif type(value) in _NUMBERS:
        array = np.asarray(value)
    elif isinstance(value, (list, tuple)) and not hasattr(value, "_fields"):
        array = _stacked(value)
    elif (
        value is np.ma.masked
        or type(value) is np.ma.mvoid
        or (type(value) is np.ma.MaskedArray and _is_only_values(value.data))
    ):
        array = without_default_fill(value)
    elif not (array := np.asarray(value)).dtype.hasobject and not _is_only_values(value):
        raise TypeError(
            f"a store keeps only the values of a field, and would drop the rest of this {type(value).__name__}: "
            "convert it to a plain array, and give what else you need fields of its own"
        )
    if array.dtype.hasobject or not array.itemsize:
        rule = "a field of a sample must be an array whose elements have a fixed size"
        raise TypeError(f"{rule}, not one of {array.dtype}")
    return array


def _is_only_values(value: Any) -> bool:
    if isinstance(value, (str, bytes)):  # NumPy takes zeros at the end for padding
        return value[-1:] not in ("\0" if isinstance(value, str) else b"\0",)
    if isinstance(value, _ONLY_VALUES):
        return True
    if isinstance(value, np.ndarray):
        return not getattr(value, "__dict__", None)  # where a subclass has its unit, say
    return hasattr(value, "__dlpack__")


def _stacked(items: Sequence[Any]) -> NDArray[Any]:
    kinds = set(map(type, items))
    if len(kinds) <= 1 and kinds <= _NUMBERS:
        array = np.asarray(items)
        if kinds != {int} or array.dtype.kind != "f":
            return array
    parts = [_array_of(item) for item in items]
    array = stacked(parts) if any(map(is_masked, parts)) else np.array(parts)
    for index, part in enumerate(parts):
        if part.dtype != array.dtype and not _holds(array[index, ...], part):
            raise TypeError(f"an array of {array.dtype} can't hold all of a list's items, one of which is {part!r}")
    return array


def _holds(converted: NDArray[Any], part: NDArray[Any]) -> bool:
    if part.dtype.kind in "iu" and converted.dtype.kind in "fc":
        return bool(np.array_equal(converted.astype(object), part.astype(object)))  # Python compares them exactly
    if part.dtype.kind == converted.dtype.kind in "mM":  # a finer unit has a shorter range
        return converted.astype(part.dtype).tobytes() == part.tobytes()
    return part.dtype.kind == converted.dtype.kind or {part.dtype.kind, converted.dtype.kind} <= set("biufc")
