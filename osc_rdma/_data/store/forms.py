"""What all samples of a store have in common, and how an owner lays out its own. This module needs no MPI.

An owner's memory has its index, and then its samples. A sample is the bytes of its fields, one after the other.
The index has a row of 64-bit integers for each sample: its offset, and the length of each field whose length varies.
If none does, there is no index.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from osc_rdma._data.store import masks
from osc_rdma._data.store.samples import taken_apart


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
    container: type | None  # dict, tuple or a named tuple; None if a sample is one array
    fields: dict[Hashable, Field]  # by key or position

    def __str__(self) -> str:
        fields = {key: field for key, field in self.fields.items() if not isinstance(key, masks.Hidden)}
        if self.container is dict:
            return "{" + ", ".join(f"{key!r}: {field}" for key, field in fields.items()) + "}"
        listed = ", ".join(map(str, fields.values()))
        return f"{self.container.__name__.removeprefix('tuple')}({listed})" if self.container else listed

    def is_plain(self) -> bool:
        """Whether a sample is just its fields, in a built-in container."""
        return self.container in (None, tuple, dict) and not any(isinstance(key, masks.Hidden) for key in self.fields)

    def assemble(self, values: Sequence[Any]) -> Any:
        """A sample or a batch, of a value for each field."""
        fields = masks.joined(dict(zip(self.fields, values, strict=True)))
        if self.container is None or self.container is dict:
            return fields if self.container else fields[0]
        return tuple.__new__(self.container, fields.values())


class Shard(NamedTuple):
    """One rank's samples."""

    form: Form | None  # None if there are none
    columns: dict[Hashable, list[NDArray[Any]]]
    lengths: dict[Hashable, NDArray[np.int64]]  # of the arrays in each column
    size: int

    def masked_keys(self) -> list[Hashable]:
        return [key for key, column in self.columns.items() if any(map(masks.is_masked, column))]

    def with_masks(self, keys: Sequence[Hashable]) -> Shard:
        """With hidden fields for the masks of those, so that all fields are plain arrays."""
        if not (keys and self.form):
            return self
        hidden = {name: column for key in keys for name, column in masks.hidden_columns(key, self.columns[key]).items()}
        fields = self.form.fields | {name: _field_of(column[0]) for name, column in hidden.items()}
        lengths = self.lengths | {name: _lengths_of(column) for name, column in hidden.items()}
        return Shard(Form(self.form.container, fields), self.columns | hidden, lengths, self.size)

    def common_lengths(self) -> dict[Hashable, int | None]:
        """For each field, the length that it has in all samples, or None."""
        return {key: int(each[0]) if np.ptp(each) == 0 else None for key, each in self.lengths.items()}


def read_shard(samples: Iterable[Any]) -> Shard:
    """Only arrays that may not last are copied: a generator may fill the same buffer again."""
    lasts = isinstance(samples, (list, tuple, np.ndarray))
    form, size = None, 0
    columns: dict[Hashable, list[NDArray[Any]]] = {}
    for size, sample in enumerate(samples, 1):
        container, arrays = taken_apart(sample)
        found = Form(container, {key: _field_of(array) for key, array in arrays.items()})
        form = form or found
        if found != form:
            rule = "samples may differ only in the length of their first axes"
            raise ValueError(f"{rule}: sample 0 is {form}, and sample {size - 1} is {found}")
        for key, array in arrays.items():
            columns.setdefault(key, []).append(array if lasts else array.copy())
    return Shard(form, columns, {key: _lengths_of(column) for key, column in columns.items()}, size)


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


def _lengths_of(column: list[NDArray[Any]]) -> NDArray[np.int64]:
    return np.array([len(array) if array.ndim else 1 for array in column], np.int64)


def _field_of(array: NDArray[Any]) -> Field:
    return Field(array.dtype, array.shape[1:] if array.ndim else None)
