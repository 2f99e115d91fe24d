"""What all samples of a store have in common, and how an owner lays out its own. This module needs no MPI.

An owner's memory has its index, and then its samples. A sample is the bytes of its fields, one after the other.
The index has a row of 64-bit integers for each sample: its offset, and the length of each field whose length varies.
If none does, there is no index.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from osc_rdma._data.store import masks
from osc_rdma._data.store.samples import taken_apart

RULE = "samples may differ only in the length of their first axes"
Lengths = dict[Hashable, int | None]  # for each field, the length that it has in all samples, or None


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


class Shard:
    """One rank's samples. Its methods are called in their order here."""

    def __init__(self, samples: Iterable[Any]) -> None:
        """Only arrays that may not last are copied: a generator may fill the same buffer again."""
        lasts = isinstance(samples, (list, tuple, np.ndarray))
        self._form: Form | None = None  # if there are no samples
        self._columns: dict[Hashable, list[NDArray[Any]]] = {}
        self.size = 0
        for sample in samples:
            container, arrays = taken_apart(sample)
            found = Form(container, {key: _field_of(array) for key, array in arrays.items()})
            self._form = self._form or found
            if found != self._form:
                raise ValueError(f"{RULE}: sample 0 is {self._form}, and sample {self.size} is {found}")
            for key, array in arrays.items():
                self._columns.setdefault(key, []).append(array if lasts else array.copy())
            self.size += 1
        self.masked_keys = [key for key, column in self._columns.items() if any(map(masks.is_masked, column))]

    def describe(self, masked_keys: Iterable[Hashable]) -> tuple[Form | None, Lengths]:
        """First add hidden fields for the masks of those, so that all fields are plain arrays."""
        for key in masked_keys:
            if self._form and key in self._columns:
                self._columns |= (hidden := masks.hidden_columns(key, self._columns[key]))
                self._form.fields.update({name: _field_of(column[0]) for name, column in hidden.items()})
        self._lengths = {key: _lengths_of(column) for key, column in self._columns.items()}
        return self._form, {key: int(each[0]) if np.ptp(each) == 0 else None for key, each in self._lengths.items()}

    def lay_out(self, form: Form, lengths: Lengths) -> int:
        """By what all ranks have in common. Return the size of this one's memory."""
        varying = [key for key in lengths if lengths[key] is None]
        self._columns = {key: self._columns.get(key, []) for key in form.fields}
        self._index = np.empty((self.size, len(varying) + 1 if varying else 0), np.int64)
        sizes = np.zeros(self.size, np.int64)
        for key, each in self._lengths.items():
            sizes += each * form.fields[key].row_bytes
        if self._index.size:
            offsets = self._index.nbytes + np.cumsum(sizes) - sizes
            np.stack([offsets, *(self._lengths[key] for key in varying)], 1, self._index)
        return self._index.nbytes + int(sizes.sum())

    def write(self, memory: memoryview) -> None:
        offset = 0
        for arrays in ([self._index], *zip(*self._columns.values(), strict=True)):
            for array in arrays:
                np.ndarray(array.shape, array.dtype, memory, offset)[...] = array
                offset += array.nbytes


def _lengths_of(column: list[NDArray[Any]]) -> NDArray[np.int64]:
    return np.array([len(array) if array.ndim else 1 for array in column], np.int64)


def _field_of(array: NDArray[Any]) -> Field:
    return Field(array.dtype, array.shape[1:] if array.ndim else None)
