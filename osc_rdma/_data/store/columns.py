"""One field of a rank's samples, on its way into the store. This module needs no MPI."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from osc_rdma._data.store import records
from osc_rdma._data.store.forms import Field


def _keep(count: int) -> None:
    """The program's own arrays are never given up."""


@dataclasses.dataclass
class Column:
    """It can be read once: the reader gives up the bytes behind it, so that no value is held twice."""

    values: NDArray[Any]  # the values, stacked; or their rows, joined; or the bytes of their records
    offsets: NDArray[Any] | int  # where each value's rows begin, from 0, and then their end; or the length of all
    size: int  # the number of values
    field: Field | None  # None if they are not regular
    kinds: list[Any]  # their types, or for sequences the outer and the inner one; none for records
    choices: bytes = b""  # which of those each value has; past its end, the first
    release: Callable[[int], None] = _keep  # gives up the first so many bytes of `values`
    release_offsets: Callable[[int], None] = _keep

    @property
    def row_bytes(self) -> int:
        return self.field.row_bytes if self.kinds and self.field else 1

    @property
    def spooled(self) -> int:
        """The bytes that it will give up."""
        return 0 if self.release is _keep else self.values.nbytes

    @property
    def length(self) -> int | None:
        return self.offsets if isinstance(self.offsets, int) else None

    def starts(self, first: int, end: int) -> NDArray[Any]:
        return np.arange(first, end) * self.offsets if isinstance(self.offsets, int) else self.offsets[first:end]

    def __iter__(self) -> Iterator[Any]:
        """The values as they were given. Each lasts only until the next is asked for."""
        restorers, row_bytes = [*map(_restorer, self.kinds)] or [records.load], self.row_bytes
        choices = itertools.chain(self.choices, itertools.repeat(0))
        row_shape = self.field.row_shape if self.kinds and self.field else ()
        is_stacked = row_shape is None or self.values.ndim > 1 + len(row_shape)
        for first in range(0, self.size, 4096):
            start, *stops = self.starts(first, min(first + 4096, self.size) + 1).tolist()
            self.release_offsets(8 * first)
            for number, stop in enumerate(stops, first):
                self.release(start * row_bytes)
                yield restorers[next(choices)](self.values[number, ...] if is_stacked else self.values[start:stop])
                start = stop


def _restorer(kind: Any) -> Callable[[Any], Any]:
    if isinstance(kind, tuple):
        if kind == (list, list):
            return np.ndarray.tolist
        return lambda array: _nested(kind[0], kind[1], array.tolist())
    if issubclass(kind, np.ndarray):
        return np.asanyarray
    if issubclass(kind, np.generic):
        return lambda array: array[()]
    if kind.__module__ == "builtins":
        return np.ndarray.tolist
    return records.tensor_of


def _nested(outer: Any, inner: Any, items: list[Any]) -> Any:
    return outer([_nested(inner, inner, each) if type(each) is list else each for each in items])
