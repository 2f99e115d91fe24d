"""Check the arguments that make an array, and cut its axes into parts."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from osc_rdma._data.libraries import as_dtype

_T = TypeVar("_T")


class Halo(NamedTuple):
    """For each axis."""

    ghosts: tuple[int, ...]
    periodic: tuple[bool, ...]


def checked_form(shape: Any, dtype: DTypeLike) -> tuple[tuple[int, ...], np.dtype[Any]]:
    kind = np.dtype(as_dtype(dtype))
    if kind.hasobject or kind.subdtype or not kind.itemsize:
        raise TypeError(f"a GlobalArray needs elements of a fixed size, without objects or a shape, not {kind}")
    lengths = np.broadcast_to(np.empty((), kind), shape).shape
    if not lengths:
        raise ValueError("a GlobalArray needs at least one axis")
    return lengths, kind


def checked_halo(ndim: int, ghosts: Any, periodic: Any) -> Halo:
    widths = _for_each_axis("ghosts", ghosts, ndim, operator.index)
    if min(widths) < 0:
        raise ValueError(f"ghosts={ghosts} has a negative width")
    return Halo(widths, _for_each_axis("periodic", periodic, ndim, _truth))


def chosen_grid(shape: tuple[int, ...], grid: Any, ranks: int) -> tuple[int, ...]:
    """The number of parts of each axis. Each factor that is left to choose goes to the axis with the longest parts."""
    asked = [0] if grid is None else [operator.index(count) for count in grid]
    if len(asked) > len(shape) or min(asked, default=0) < 0:
        raise ValueError(f"grid={tuple(asked)} must have at most {len(shape)} numbers, none of them negative")
    free = [axis for axis, count in enumerate(asked) if not count]
    parts = [count or 1 for count in asked] + [1] * (len(shape) - len(asked))
    left, remainder = divmod(ranks, math.prod(parts))
    if remainder or (left > 1 and not free):
        raise ValueError(f"grid={tuple(asked)} cannot have exactly one block for each of {ranks} ranks")
    for factor in sorted(_prime_factors(left), reverse=True):
        parts[max(free, key=lambda axis: shape[axis] / parts[axis])] *= factor
    return tuple(parts)


def even_starts(length: int, parts: int) -> NDArray[np.int64]:
    """As `np.array_split` cuts."""
    numbers = np.arange(parts + 1)
    return numbers * (length // parts) + np.minimum(numbers, length % parts)


def _for_each_axis(name: str, given: Any, ndim: int, convert: Callable[[Any], _T]) -> tuple[_T, ...]:
    if np.ndim(given) == 0:
        return (convert(given),) * ndim
    if len(given) != ndim:
        raise ValueError(f"{name} must be one value, or one for each of the {ndim} axes, not {len(given)}")
    return tuple(map(convert, given))


def _truth(value: Any) -> bool:
    if not isinstance(value, (int, np.integer, np.bool_)):
        raise TypeError(f"periodic must be made of booleans, not {type(value).__name__}")
    return bool(value)


def _prime_factors(number: int) -> Iterator[int]:
    factor = 2
    while number > 1:
        while number % factor:
            factor += 1
        number //= factor
        yield factor
