"""Turn a NumPy index into the blocks that it selects, in the order of the result."""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from osc_rdma._array.rows import Rows
from osc_rdma._core.domain import Domain


class Selection(NamedTuple):
    """The first three are the arguments of `Rows.begin`."""

    rows: Rows
    where: int | NDArray[np.int64]
    length: int
    shape: tuple[int, ...]


class Indexer:
    """For an array of this shape, whose rank r holds the rows `starts[r]` to `starts[r + 1]`."""

    def __init__(self, domain: Domain, starts: NDArray[np.int64], shape: tuple[int, ...], itemsize: int) -> None:
        self._shape, self._row_shape, self._itemsize = shape, shape[1:], itemsize
        self._strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]  # in elements
        self._row_bytes = self._strides[0] * itemsize
        self._rows = Rows(domain, starts, self._row_bytes)
        self._elements = Rows(domain, starts * self._strides[0], itemsize)
        self._phantom = np.broadcast_to(np.empty((), "V0"), shape)  # takes no memory, and neither do its parts

    def select(self, index: Any) -> Selection:
        """Indices of whole rows in an array are left for `Rows` to check."""
        kind = type(index)
        if kind is np.ndarray and index.dtype.kind in "iu":
            where = np.ascontiguousarray(index, np.int64)
            return Selection(self._rows, where, self._row_bytes, index.shape + self._row_shape)
        if kind is int or isinstance(index, np.integer):
            row, count = operator.index(index), self._shape[0]
            if not -count <= row < count:
                raise IndexError(f"index {row} is out of bounds for axis 0 with size {count}")
            return Selection(self._rows, row % count, self._row_bytes, self._row_shape)
        if kind is slice or index is ...:
            rows = range(self._shape[0])[index if kind is slice else slice(None)]
            shape = (len(rows), *self._row_shape)
            if rows.step == 1:
                return Selection(self._rows, rows.start, len(rows) * self._row_bytes, shape)
            return Selection(self._rows, _numbers(rows), self._row_bytes, shape)
        return self.select_blocks(index)

    def select_blocks(self, index: Any) -> Selection:
        """Any index at all. `where` is an array, and no block crosses the end of a row."""
        shape = self._phantom[index].shape  # NumPy checks the index
        if not math.prod(shape):
            return Selection(self._elements, np.empty(0, np.int64), 0, shape)
        slices, picked, place = self._split(index if isinstance(index, tuple) else (index,))
        block = 1
        while slices and (len(slices) > place or picked.size == 1):
            axis, numbers = slices[-1]
            if axis == 0 or numbers.step != 1 or self._strides[axis] != block:
                break
            picked, block = picked + numbers.start * block, block * len(numbers)
            slices.pop()
        terms = [_numbers(numbers) * self._strides[axis] for axis, numbers in slices]
        terms.insert(place, picked.ravel())
        where = terms.pop()
        while terms:
            where = np.add.outer(terms.pop(), where).ravel()
        return Selection(self._elements, where, block * self._itemsize, shape)

    def _split(self, index: tuple[Any, ...]) -> tuple[list[tuple[int, range]], NDArray[np.int64], int]:
        """The sliced axes; the offsets that the other entries pick; and how many slices precede those in the result."""
        entries = [each if each is None or each is ... or isinstance(each, slice) else _array(each) for each in index]
        if not any(each is ... for each in entries):
            entries.append(...)
        unnamed = len(self._shape) - sum(map(_axes_named, entries))
        slices: list[tuple[int, range]] = []
        picked, positions, place, axis = np.zeros(1, np.int64), [], 0, 0
        for position, entry in enumerate(entries):
            if isinstance(entry, np.ndarray):
                positions.append(position)
                picked, place = picked + self._offsets(entry, axis), len(slices)
                axis += _axes_named(entry)
            elif entry is not None:
                for each in [slice(None)] * unnamed if entry is ... else [entry]:
                    slices.append((axis, range(self._shape[axis])[each]))
                    axis += 1
        # NumPy puts the axes of index arrays first if anything stands between two of them.
        return slices, picked, place if positions and positions[-1] - positions[0] < len(positions) else 0

    def _offsets(self, entry: NDArray[Any], axis: int) -> Any:
        if entry.dtype.kind == "b":
            return np.flatnonzero(entry) * self._strides[axis + entry.ndim - 1]
        return np.where(entry < 0, entry + self._shape[axis], entry) * self._strides[axis]


def _numbers(numbers: range) -> NDArray[np.int64]:
    step = numbers.step if len(numbers) > 1 else 1  # or else it may not fit in 64 bits
    return numbers.start + step * np.arange(len(numbers), dtype=np.int64)


def _array(entry: Any) -> NDArray[Any]:
    array = np.asarray(entry)
    if array.dtype.kind == "O":
        array = np.asarray(operator.index(entry))
    return array if array.dtype.kind == "b" else array.astype(np.int64, copy=False)


def _axes_named(entry: Any) -> int:
    if isinstance(entry, np.ndarray) and entry.dtype.kind == "b":
        return entry.ndim
    return 0 if entry is None or entry is ... else 1
