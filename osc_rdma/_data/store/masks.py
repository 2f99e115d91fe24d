"""A masked field is stored as its data, and hidden fields for its mask and its settings. This module needs no MPI."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Hidden:
    key: Hashable  # of the masked field
    part: str


def is_masked(array: NDArray[Any]) -> bool:
    return type(array) is not np.ndarray


def without_default_fill(array: Any) -> NDArray[Any]:
    """NumPy keeps its default fill value once that has been asked for. It may not fit the dtype, and copies cast it."""
    fill = array._fill_value
    if fill is not None and np.array_equal(fill, np.ma.array(np.empty(0, array.dtype)).fill_value):
        fill = None
    return np.ma.MaskedArray(np.asarray(array), np.ma.getmask(array), fill_value=fill, hard_mask=array.hardmask)


def stacked(parts: list[NDArray[Any]]) -> NDArray[Any]:
    """The masked ones among them must agree in their fill value and hardness."""
    array, masked = np.ma.stack(parts), [part for part in parts if is_masked(part)]
    settings = {(_fill_of(part).astype(array.dtype).tobytes(), _hardness_of(part).item()) for part in masked}
    if len(settings) > 1:
        raise TypeError("the masked arrays of a list differ in their fill value or hardness, and a field has one")
    return _masked(array.data, np.ma.getmaskarray(array), _fill_of(masked[0]), _hardness_of(masked[0]))


def hidden_parts(key: Hashable) -> dict[Hashable, Callable[[Any], Any]]:
    """For each hidden field, what takes its value from a masked or plain array."""
    return {Hidden(key, part): take for part, take in _PARTS.items()}


def joined(fields: dict[Hashable, Any]) -> dict[Hashable, Any]:
    """The program's fields. Each is an array, or for a batch a pair of values and offsets."""
    visible = {key: field for key, field in fields.items() if not isinstance(key, Hidden)}
    for key, data in visible.items():
        if Hidden(key, "mask") in fields:
            parts = [data, *(fields[Hidden(key, part)] for part in _PARTS)]
            if isinstance(data, np.ndarray):
                visible[key] = _masked(*parts)
            else:
                visible[key] = data._replace(values=_masked(*(each.values for each in parts)))
    return visible


def _fill_of(array: NDArray[Any]) -> NDArray[Any]:
    """Its one value, or none for the default."""
    fill = getattr(array, "_fill_value", None)
    return np.array([] if fill is None else [fill], array.dtype)


def _hardness_of(array: NDArray[Any]) -> NDArray[Any]:
    return np.array(getattr(array, "hardmask", False))


def _masked(data: NDArray[Any], mask: NDArray[Any], fills: NDArray[Any], hardness: NDArray[Any]) -> NDArray[Any]:
    fill = fills[0] if len(fills) else None
    return np.ma.MaskedArray(data, mask, fill_value=fill, hard_mask=bool(hardness.any()), shrink=False)


_PARTS: dict[str, Callable[[Any], Any]] = {"mask": np.ma.getmaskarray, "fill": _fill_of, "hardness": _hardness_of}
