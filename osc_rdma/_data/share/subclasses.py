"""Reduce a subclass of NumPy's array to a plain array, its class and its attributes. This module needs no MPI.

Most subclasses with their own pickling add to NumPy's state, which has all elements as bytes. Their `__setstate__` can
only make a private array of those. So it gets a state without elements, and a view takes the attributes that it sets.
That is tried first beside the whole state, and a class for which it makes a difference keeps its own way.
"""

from __future__ import annotations

import contextlib
import pickle
from typing import Any

import numpy as np
from numpy.typing import NDArray

_METHODS = "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"


class _WithAttributes(np.ndarray[Any, Any]):
    """A larger class has slots or compiled fields, which a view would not take."""


def pickles_as(kind: type, base: type) -> bool:
    return issubclass(kind, base) and all(getattr(kind, name, None) is getattr(base, name, None) for name in _METHODS)


def reduce(array: Any, protocol: int) -> Any:
    kind, plain = type(array), np.asarray(array)
    if kind is np.memmap:
        return np.asarray, (plain,)
    if pickles_as(kind, np.ndarray):  # NumPy would drop the attributes
        attributes = {name: each for name, each in getattr(array, "__dict__", {}).items() if _print_of(each)[1]}
        return _view, (plain, kind), attributes or None, None, None, _set_attributes
    if plain.nbytes and not plain.dtype.hasobject and kind.__basicsize__ <= _WithAttributes.__basicsize__:
        with contextlib.suppress(Exception):
            make, arguments, state = array.__reduce_ex__(protocol)
            whole, empty = (_rebuilt(make, arguments, _copied(state, hollow)) for hollow in (None, plain))
            is_alike = type(_view(plain, kind)) is type(whole) and _prints_of(whole) == _prints_of(empty)
            if is_alike and not empty.size and _has_same_elements(np.asarray(whole), plain):
                return _view, (plain, kind), (make, arguments, _copied(state, plain)), None, None, _take_over
    return NotImplemented


def _copied(state: Any, hollow: NDArray[Any] | None) -> Any:
    """Its containers, which `__setstate__` may change. NumPy's state of the array `hollow` loses its elements."""
    if type(state) is dict:
        return {key: _copied(each, hollow) for key, each in state.items()}
    if type(state) not in (tuple, list):
        return state
    items = [_copied(each, hollow) for each in state]
    for at in range(3, len(items)):  # the shape, the dtype, the order, and the bytes
        if hollow is not None and type(items[at]) is bytes and type(items[at - 2]) is type(hollow.dtype):
            items[at - 3], items[at] = (0, *hollow.shape[1:]), b""
    return type(state)(items)


def _rebuilt(make: Any, arguments: tuple[Any, ...], state: Any) -> Any:
    array = make(*arguments)
    array.__setstate__(state)
    return array


def _print_of(value: Any) -> tuple[type, list[Any]]:
    """What tells it from other values: its type, and its pickle if it has one."""
    buffers: list[pickle.PickleBuffer] = []
    try:
        return type(value), [pickle.dumps(value, 5, buffer_callback=buffers.append), *(each.raw() for each in buffers)]
    except Exception:
        return type(value), []


def _prints_of(array: NDArray[Any]) -> dict[str, Any]:
    return {name: _print_of(each) for name, each in vars(array).items()}


def _has_same_elements(first: NDArray[Any], second: NDArray[Any]) -> bool:
    bits = f"u{first.itemsize}" if first.itemsize in (1, 2, 4, 8) else f"V{first.itemsize}"
    return first.dtype == second.dtype and bool(np.array_equal(first.view(bits), second.view(bits)))


def _view(plain: NDArray[Any], kind: type[NDArray[Any]]) -> NDArray[Any]:
    return plain.view(kind)


def _set_attributes(array: NDArray[Any], attributes: dict[str, Any]) -> None:
    vars(array).update(attributes)


def _take_over(array: NDArray[Any], reduction: tuple[Any, Any, Any]) -> None:
    empty = _rebuilt(*reduction)
    array.__dict__ = vars(empty)
    if not empty.flags.writeable:
        array.flags.writeable = False
