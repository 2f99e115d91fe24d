"""A masked field is stored as three: its data, and hidden ones for its mask and its fill value. This needs no MPI."""

from __future__ import annotations

from collections.abc import Hashable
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
    return np.ma.MaskedArray(array.data, np.ma.getmask(array), fill_value=fill)


def hidden_columns(key: Hashable, column: list[NDArray[Any]]) -> dict[Hashable, list[NDArray[Any]]]:
    masks, fills = [np.ma.getmaskarray(array) for array in column], [_fill_of(array) for array in column]
    return {Hidden(key, "mask"): masks, Hidden(key, "fill"): fills}


def joined(fields: dict[Hashable, Any]) -> dict[Hashable, Any]:
    """The program's fields. Each is an array, or for a batch a pair of values and offsets."""
    visible = {key: field for key, field in fields.items() if not isinstance(key, Hidden)}
    for key, data in visible.items():
        mask, fill = fields.get(Hidden(key, "mask")), fields.get(Hidden(key, "fill"))
        if isinstance(data, tuple) and mask and fill:
            visible[key] = data._replace(values=_masked(data.values, mask.values, fill.values))  # type: ignore[attr-defined]
        elif mask is not None and fill is not None:
            visible[key] = _masked(data, mask, fill)
    return visible


def _fill_of(array: NDArray[Any]) -> NDArray[Any]:
    """Its one value, or none for the default."""
    fill = getattr(array, "_fill_value", None)
    return np.array([] if fill is None else [fill], array.dtype)


def _masked(data: NDArray[Any], mask: NDArray[Any], fills: NDArray[Any]) -> NDArray[Any]:
    return np.ma.MaskedArray(data, mask, fill_value=fills[0] if len(fills) else None, shrink=False)
