"""What all samples of a store have in common. This module needs no MPI.

A field is *regular* if all of its values are arrays that differ only in the length of their first axis, or become such.
Any other field is kept as records, one for each value. If the samples differ in their keys, each is one such value.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from osc_rdma._data.store import masks

Lengths = dict[Hashable, int | None]  # for each field, the number of rows that it has in all samples, or None


class Field(NamedTuple):
    """A regular one."""

    dtype: np.dtype[Any]
    row_shape: tuple[int, ...] | None  # the axes after the first; None if it has no axes
    is_scalar: bool = False  # no value is an array
    is_masked: bool = False

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.row_shape or ())

    def __str__(self) -> str:
        axes = [] if self.row_shape is None else ["n", *map(str, self.row_shape)]
        return f"{self.dtype}[{', '.join(axes)}]"


class Form(NamedTuple):
    container: type | None  # dict, tuple or a named tuple; None if a sample is one value
    fields: dict[Hashable, Field | None]  # by key or position; None for records

    def __str__(self) -> str:
        fields = {key: field or "object" for key, field in self.fields.items() if not isinstance(key, masks.Hidden)}
        if self.container is dict:
            return "{" + ", ".join(f"{key!r}: {field}" for key, field in fields.items()) + "}"
        listed = ", ".join(map(str, fields.values()))
        return f"{self.container.__name__.removeprefix('tuple')}({listed})" if self.container else listed


WHOLE = Form(None, {0: None})  # of samples that have nothing in common
