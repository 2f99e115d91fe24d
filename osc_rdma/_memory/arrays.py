"""NumPy arrays in shareable memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from osc_rdma._memory.heap import Allocation

_Shape = SupportsIndex | Sequence[SupportsIndex]


def empty(shape: _Shape, dtype: DTypeLike = float, order: Literal["C", "F"] = "C") -> NDArray[Any]:
    """Like `numpy.empty`, in memory that ranks of this host map when it is given to `Create` or `Attach`."""
    return _array(shape, dtype, order, zeroed=False)


def zeros(shape: _Shape, dtype: DTypeLike = float, order: Literal["C", "F"] = "C") -> NDArray[Any]:
    """Like `numpy.zeros`, in memory that ranks of this host map when it is given to `Create` or `Attach`."""
    return _array(shape, dtype, order, zeroed=True)


def shareable_form(shape: _Shape, dtype: DTypeLike) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The two arguments, checked as NumPy checks them."""
    kind = np.dtype(dtype)
    if kind.hasobject:
        raise TypeError("Python objects cannot live in shareable memory")
    return np.broadcast_to(0, shape).shape, kind  # type: ignore[arg-type]


def _array(shape: _Shape, dtype: DTypeLike, order: Literal["C", "F"], zeroed: bool) -> NDArray[Any]:
    lengths, kind = shareable_form(shape, dtype)
    memory: Any = Allocation(math.prod(lengths) * kind.itemsize, zeroed=zeroed, private=True)
    return np.ndarray(lengths, kind, memory, order=order)
