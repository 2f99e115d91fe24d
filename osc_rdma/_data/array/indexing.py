"""Turn any NumPy index into selections, one for each slab of the result. This module needs no MPI.

Nothing here takes memory in proportion to the result, unless a large mask comes with further index arrays.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from osc_rdma._data.array.distribution import Distribution
from osc_rdma._data.array.selection import Selection, select
from osc_rdma._data.array.slabs import SLAB_BYTES, Slab, slabs
from osc_rdma._data.libraries import on_host

_STRETCH = 65536  # elements of a mask that are searched at a time
_NEW, _POINTS = -1, -2  # in place of an axis of the array, for one of the result

Parts = Iterable[tuple[Slab, Selection]]


def resolve(distribution: Distribution, index: Any, whole: bool) -> tuple[tuple[int, ...], Parts]:
    """The result's shape, and its parts. With `whole`, the caller needs no temporaries, so a part may be large."""
    selection = select(distribution, index) or select(distribution, index := on_host(index))
    if selection and (whole or selection.nbytes <= SLAB_BYTES):
        return selection.shape, [((...,), selection)]
    general = Index(distribution.shape, index, is_checked=selection is not None)
    return general.shape, general.parts(distribution, whole)


def coordinates(lengths: tuple[int, ...], index: Any, least: int) -> tuple[tuple[int, ...], list[NDArray[np.int64]]]:
    """The result's shape and `Index.coordinates`, for as many first axes as the index names, and `least` at least."""
    entries = on_host(index if isinstance(index, tuple) else (index,))
    general = Index(lengths[: max(sum(_axes_named(_entry(each)) for each in entries), least)], entries)
    return general.shape, general.coordinates()


class Index:
    """An index of an array of the shape `lengths`, taken apart. It raises NumPy's errors."""

    def __init__(self, lengths: tuple[int, ...], index: Any, is_checked: bool = False) -> None:
        given = index if isinstance(index, tuple) else (index,)
        mask = _lone_mask(given)
        if not is_checked:  # on an array that takes no memory, and with a mask that selects nothing
            blank = None if mask is None else np.broadcast_to(False, mask.shape)
            _phantom(lengths)[tuple(blank if each is mask else each for each in given)]
        self._lengths = lengths
        self._ranges = [range(length) for length in lengths]
        self._picks: dict[int, NDArray[Any]] = {}  # by axis
        self._mask: tuple[int, _Mask] | None = None  # and its first axis
        self._axes: list[int] = []  # for each of the result's
        self._place = 0  # the axis of the array before which the points come
        self._read([_entry(each) for each in given], mask)
        points = iter(self._point_shape)
        self.shape = tuple(
            next(points) if axis == _POINTS else 1 if axis == _NEW else len(self._ranges[axis]) for axis in self._axes
        )

    def _read(self, entries: list[Any], mask: NDArray[Any] | None) -> None:
        if not any(each is ... for each in entries):
            entries.append(...)
        unnamed = len(self._lengths) - sum(map(_axes_named, entries))
        positions: list[int] = []  # of the arrays among the entries
        shapes, axis, before = [], 0, 0
        for position, entry in enumerate(entries):
            count = unnamed if entry is ... else _axes_named(entry)
            if isinstance(entry, np.ndarray):
                if not positions:
                    before, self._place = len(self._axes), axis
                positions.append(position)
                self._ranges[axis : axis + count] = [range(1)] * count
                shapes.append(self._read_array(entry, axis, entry is mask))
            elif entry is None:
                self._axes.append(_NEW)
            else:
                self._axes += range(axis, axis + count)
                if entry is not ...:
                    self._ranges[axis] = self._ranges[axis][entry]
            axis += count
        # NumPy puts the axes of index arrays first if anything stands between two of them.
        if positions and positions[-1] - positions[0] >= len(positions):
            before = self._place = 0
        self._point_shape = shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)
        self._axes[before:before] = [_POINTS] * len(self._point_shape)
        for axis, picks in self._picks.items():
            if picks.shape != self._point_shape:
                self._picks[axis] = np.broadcast_to(picks, self._point_shape)

    def _read_array(self, entry: NDArray[Any], axis: int, is_lone_mask: bool) -> tuple[int, ...]:
        """Return the shape of its points."""
        if is_lone_mask:
            self._mask = axis, _Mask(entry)
            return (self._mask[1].count,)
        if entry.dtype.kind == "b":
            if entry.ndim:
                self._picks.update(enumerate(entry.nonzero(), axis))
            return (int(np.count_nonzero(entry)),)
        if entry.ndim:
            self._picks[axis] = entry
        else:
            start = int(entry.astype(np.int64)) % max(self._lengths[axis], 1)
            self._ranges[axis] = range(start, start + 1)
        return entry.shape

    def parts(self, distribution: Distribution, whole: bool) -> Iterator[tuple[Slab, Selection]]:
        size = math.prod(self.shape)
        if not size:
            return
        picked = len(self._picks) + (self._mask[1].ndim if self._mask else 0)
        # Each point takes a word for each picked axis.
        most = SLAB_BYTES // (8 * picked) * (size // math.prod(self._point_shape)) if picked else size
        for slab in slabs(
            self.shape, min(most, size if whole and not picked else SLAB_BYTES // distribution.dtype.itemsize)
        ):
            ranges = list(self._ranges)
            for axis, part in zip(self._axes, slab, strict=False):
                if axis >= 0:
                    ranges[axis] = ranges[axis][part]
            yield slab, Selection.of(distribution, ranges, self._picks_in(slab), self._place)

    def at_once(self, distribution: Distribution) -> tuple[Selection, tuple[int, ...], int]:
        """For an index with arrays: one selection of all, the result's shape, and where the points' axes begin."""
        picks = self._picks_in(tuple(slice(0, length) for length in self.shape))
        return Selection.of(distribution, self._ranges, picks, self._place), self.shape, self._axes.index(_POINTS)

    def _picks_in(self, slab: Slab) -> dict[int, NDArray[np.int64]]:
        points = tuple(part for axis, part in zip(self._axes, slab, strict=False) if axis == _POINTS)
        found = {axis: picks[points] for axis, picks in self._picks.items()}
        if self._mask:
            found.update(enumerate(self._mask[1].indices(points[0]), self._mask[0]))
        return {axis: np.ascontiguousarray(picks, np.int64) for axis, picks in found.items()}

    def coordinates(self) -> list[NDArray[np.int64]]:
        """For each axis of the array, the index of each element of the result, in an array that broadcasts to that."""
        picks = self._picks_in(tuple(slice(0, length) for length in self.shape))
        found = []
        for axis, numbers in enumerate(self._ranges):
            if axis in picks:
                indices, own = np.where(picks[axis] < 0, picks[axis] + self._lengths[axis], picks[axis]), _POINTS
            else:
                step = numbers.step if len(numbers) > 1 else 1  # or else it may not fit in 64 bits
                indices, own = numbers.start + step * np.arange(len(numbers)), axis
            found.append(
                indices.reshape([n if each == own else 1 for each, n in zip(self._axes, self.shape, strict=True)])
            )
        return found


class _Mask:
    """A large mask, whose true elements are found a few at a time."""

    def __init__(self, mask: NDArray[np.bool_]) -> None:
        self.ndim, self._shape = mask.ndim, mask.shape
        self._stretches = [mask[slab] for slab in slabs(mask.shape, _STRETCH)]
        self._starts = np.cumsum([0, *(stretch.size for stretch in self._stretches)])
        self._trues_before = np.cumsum([0, *map(np.count_nonzero, self._stretches)])
        self.count = int(self._trues_before[-1])

    def indices(self, trues: slice) -> tuple[NDArray[np.int64], ...]:
        """Those of `mask.nonzero()`, cut to this slice."""
        first, last = np.searchsorted(self._trues_before, [trues.start, trues.stop - 1], "right") - 1
        found = [np.flatnonzero(self._stretches[number]) + self._starts[number] for number in range(first, last + 1)]
        flat = np.concatenate([np.empty(0, np.int64), *found])[trues.start - self._trues_before[first] :]
        flat = flat[: trues.stop - trues.start]
        return np.unravel_index(flat, self._shape) if self.ndim > 1 else (flat,)


@functools.lru_cache(64)
def _phantom(lengths: tuple[int, ...]) -> NDArray[Any]:
    return np.broadcast_to(np.empty((), "V0"), lengths)


def _lone_mask(entries: tuple[Any, ...]) -> NDArray[Any] | None:
    """The one entry that is not basic, if that is a large mask."""
    others = [each for each in entries if not (each is None or each is ... or _is_basic(each))]
    if len(others) == 1 and type(others[0]) is np.ndarray and others[0].dtype.kind == "b" and others[0].size > _STRETCH:
        return others[0]
    return None


def _is_basic(entry: Any) -> bool:
    return type(entry) in (slice, int) or isinstance(entry, np.integer)


def _entry(entry: Any) -> Any:
    """Whatever is not None, an ellipsis or a slice becomes an array."""
    if entry is None or entry is ... or type(entry) is slice:
        return entry
    array = np.asarray(entry)
    if array.dtype.kind == "O":
        return np.asarray(operator.index(entry))
    return array if array.size or array.dtype.kind in "biu" else array.astype(np.int64)  # an empty list has floats


def _axes_named(entry: Any) -> int:
    if isinstance(entry, np.ndarray) and entry.dtype.kind == "b":
        return entry.ndim
    return 0 if entry is None or entry is ... else 1
