"""What all samples of a store have in common, and how an owner lays out its own. This module needs no MPI.

An owner's memory has its index, and then its samples. A sample is the bytes of its fields, one after the other.
The index has a row of 64-bit integers for each sample: its offset, and the length of each field whose length varies.
If none does, there is no index.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Field(NamedTuple):
    dtype: np.dtype[Any]
    row_shape: tuple[int, ...] | None  # the axes after the first; None if it has no axes

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.row_shape or ())

    def __str__(self) -> str:
        axes = [] if self.row_shape is None else ["n", *map(str, self.row_shape)]
        return f"{self.dtype}[{', '.join(axes)}]"


class Form(NamedTuple):
    container: type | None  # tuple or dict; None if a sample is one array
    fields: dict[Hashable, Field]  # by key or position

    def __str__(self) -> str:
        if self.container is dict:
            return "{" + ", ".join(f"{key!r}: {field}" for key, field in self.fields.items()) + "}"
        listed = ", ".join(map(str, self.fields.values()))
        return f"({listed})" if self.container else listed


class Shard(NamedTuple):
    """One rank's samples."""

    form: Form | None  # None if there are none
    columns: dict[Hashable, list[NDArray[Any]]]
    lengths: dict[Hashable, NDArray[np.int64]]  # of the arrays in each column
    size: int

    def common_lengths(self) -> dict[Hashable, int | None]:
        """For each field, the length that it has in all samples, or None."""
        return {key: int(each[0]) if np.ptp(each) == 0 else None for key, each in self.lengths.items()}


def read_shard(samples: Iterable[Any]) -> Shard:
    """Only arrays that may not last are copied: a generator may fill the same buffer again."""
    lasts = isinstance(samples, (list, tuple, np.ndarray))
    form, size = None, 0
    columns: dict[Hashable, list[NDArray[Any]]] = {}
    for size, sample in enumerate(samples, 1):
        container, arrays = _taken_apart(sample)
        found = Form(container, {key: _field_of(array) for key, array in arrays.items()})
        form = form or found
        if found != form:
            rule = "samples may differ only in the length of their first axes"
            raise ValueError(f"{rule}: sample 0 is {form}, and sample {size - 1} is {found}")
        for key, array in arrays.items():
            columns.setdefault(key, []).append(array if lasts else array.copy())
    lengths = {
        key: np.array([len(array) if array.ndim else 1 for array in column], np.int64)
        for key, column in columns.items()
    }
    return Shard(form, columns, lengths, size)


class Packing:
    """A shard, ready to be written. `varying` has the keys of the fields whose lengths go into the index."""

    def __init__(self, shard: Shard, form: Form, varying: Sequence[Hashable]) -> None:
        self._columns = [shard.columns[key] for key in form.fields] if shard.size else []
        self._index = np.empty((shard.size, len(varying) + 1 if varying else 0), np.int64)
        sizes = np.zeros(shard.size, np.int64)
        for key, lengths in shard.lengths.items():
            sizes += lengths * form.fields[key].row_bytes
        if self._index.size:
            offsets = self._index.nbytes + np.cumsum(sizes) - sizes
            np.stack([offsets, *(shard.lengths[key] for key in varying)], 1, self._index)
        self.nbytes = self._index.nbytes + int(sizes.sum())

    def write(self, memory: memoryview) -> None:
        offset = 0
        for arrays in ([self._index], *zip(*self._columns, strict=True)):
            for array in arrays:
                np.ndarray(array.shape, array.dtype, memory, offset)[...] = array
                offset += array.nbytes


def _taken_apart(sample: Any) -> tuple[type | None, dict[Hashable, NDArray[Any]]]:
    if isinstance(sample, Mapping):
        return dict, {key: np.asarray(value) for key, value in sample.items()}
    if isinstance(sample, tuple):
        return tuple, dict(enumerate(map(np.asarray, sample)))
    return None, {0: np.asarray(sample)}


def _field_of(array: NDArray[Any]) -> Field:
    if array.dtype.hasobject or not array.itemsize:
        raise TypeError(
            f"a field of a sample must be an array whose elements have a fixed size, not one of {array.dtype}"
        )
    return Field(array.dtype, array.shape[1:] if array.ndim else None)
