"""A rank's samples as columns: from an iterable, or from arrays. This module needs no MPI."""

from __future__ import annotations

import dataclasses
import itertools
import pickle
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from osc_rdma._data.store import masks
from osc_rdma._data.store.batches import Joined
from osc_rdma._data.store.collectors import Collector, Splitter
from osc_rdma._data.store.columns import Column
from osc_rdma._data.store.forms import WHOLE, Field, Form
from osc_rdma._data.store.samples import array_of, common_field, contained, outline_of


class Shard(NamedTuple):
    outline: Form | None  # the container and the keys of all samples, without their fields; None if they differ
    columns: dict[Hashable, Column]
    size: int
    kind: type | None  # of the samples, if they are split; or else its one column has whole samples

    def samples(self) -> Iterator[Any]:
        """Read the columns."""
        if not self.kind:
            return iter(self.columns[0])
        rows = zip(*self.columns.values(), strict=True) if self.columns else itertools.repeat((), self.size)
        return (contained(self.kind, self.columns, row) for row in rows)

    def arranged(self, outline: Form | None) -> Shard:
        """By the outline that all ranks have in common: with a column for each field, or with whole samples."""
        if not (outline and outline.container):
            return _whole(None, self.samples()) if self.kind else self
        if self.kind or not self.size:
            return self
        return of_samples(map(dict if outline.container is dict else tuple, self.samples()))

    def converted(self, form: Form) -> dict[Hashable, Column]:
        """Plain arrays for each regular field, and records for each other. Hidden fields for masks come last."""
        columns = {}
        hidden: dict[Hashable, Column] = {}
        for key, field in form.fields.items() if self.size else ():
            column = self.columns[key]
            if field is None:
                columns[key] = _collected(column, True) if column.kinds else column
            elif column.kinds and not field.is_masked:
                columns[key] = column
            elif column.kinds == [np.ma.MaskedArray]:
                columns[key] = dataclasses.replace(column, values=np.asarray(column.values))
                hidden |= zip(masks.hidden_parts(key), _hidden_columns(column, field), strict=True)
            else:
                parts: dict[Hashable, Any] = {key: np.asarray, **(masks.hidden_parts(key) if field.is_masked else {})}
                collectors = {name: Collector() for name in parts}
                for array in map(array_of, column):
                    for name, take in parts.items():
                        collectors[name].add(take(array))
                columns[key] = collectors.pop(key).finish()
                hidden |= {name: collector.finish() for name, collector in collectors.items()}
                if not (columns[key].kinds and common_field(field, columns[key].field)):
                    raise TypeError(f"the values of the field {key!r} change their form when they are pickled")
        return columns | hidden


def _hidden_columns(column: Column, field: Field) -> Iterator[Column]:
    """Of one masked array."""
    mask, *settings = (take(column.values) for take in masks.hidden_parts(None).values())
    yield dataclasses.replace(column, values=mask, field=Field(mask.dtype, field.row_shape))
    yield from (_column_of(None, np.broadcast_to(each, (column.size, *each.shape))) for each in settings)


def of_samples(samples: Iterable[Any]) -> Shard:
    """Each is copied before the next is asked for: a generator may fill the same buffer again."""
    rest = iter(samples)
    if not (first := list(itertools.islice(rest, 1))):
        return Shard(None, {}, 0, None)
    outline, kind, rest = outline_of(first[0]), type(first[0]), itertools.chain(first, rest)
    if not _finds_its_keys(outline):
        return _whole(None, rest)
    # A split would forget any other class, which the samples keep if they turn out to differ.
    if not outline.container or (outline.container in (dict, tuple) and kind not in (dict, OrderedDict, tuple)):
        return _whole(outline, rest)
    splitter, size = Splitter(kind, outline.fields), 0
    add = splitter.add
    for sample in rest:
        if not add(sample):
            earlier = Shard(outline, splitter.finish(), size, kind).samples()
            return _whole(outline, itertools.chain(earlier, [sample], rest))
        size += 1
    return Shard(outline, splitter.finish(), size, kind)


def _finds_its_keys(outline: Form) -> bool:
    """Other processes look fields up by copies of the keys, and some objects equal no copy."""
    return bool(pickle.loads(pickle.dumps(outline)) == outline)


def _whole(outline: Form | None, samples: Iterable[Any]) -> Shard:
    """The shard keeps the `outline` if all samples have it."""
    collector, bare = Collector(outline != WHOLE), None
    add = collector.add
    for sample in samples:
        if outline and type(sample) is not bare:
            outline = outline if outline_of(sample) == outline else None
            bare = type(sample) if outline == WHOLE else None
        add(sample)
    column = collector.finish()
    return Shard(outline, {0: column}, column.size, None)


def _collected(values: Iterable[Any], as_records: bool = False) -> Column:
    collector = Collector(as_records)
    for value in values:
        collector.add(value)
    return collector.finish()


def of_arrays(fields: Any) -> Shard:
    """Plain arrays are not copied."""
    fields = dict(fields) if hasattr(fields, "columns") and hasattr(fields, "keys") else fields  # a data frame
    outline = WHOLE if isinstance(fields, Joined) else outline_of(fields)
    given = {key: fields[key] for key in outline.fields} if outline.container else {0: fields}
    columns = {key: _column_of(key, each) for key, each in given.items()}
    sizes = {key: column.size for key, column in columns.items()}
    if len(set(sizes.values())) != 1:
        raise ValueError(f"there must be fields, all with the same number of samples, not {sizes}")
    shard = Shard(outline, columns, max(sizes.values()), outline.container)
    return shard if _finds_its_keys(outline) else shard.arranged(None)


def _column_of(key: Hashable, given: Any) -> Column:
    is_pair = isinstance(given, tuple) and len(given) == 2
    values = given[0] if is_pair else np.asarray(given) if isinstance(given, range) else given
    if not (isinstance(values, list) or (hasattr(values, "dtype") and len(getattr(values, "shape", ())))):
        raise TypeError(
            f"the field {key!r} must be an array with axes, a list, or a pair of values and offsets, "
            f"not {type(values).__name__}"
        )
    if isinstance(getattr(values, "dtype", None), np.dtype) and hasattr(values, "__array__"):
        values = np.asanyarray(values)  # of pandas, h5py or netCDF
    offsets = _checked_offsets(key, given[1], len(values)) if is_pair else None
    array = None if isinstance(values, list) else array_of(values)
    if array is None:
        pairs = () if offsets is None else itertools.pairwise(map(int, offsets))
        return _collected(values if offsets is None else (values[start:stop] for start, stop in pairs))
    if offsets is None and array.ndim == 1 and not masks.is_masked(array):
        kind = {"U": str, "S": bytes}.get(array.dtype.kind, np.generic)
        return Column(array, 1, len(array), Field(array.dtype, None, True), [kind])
    row_shape = array.shape[1:] if is_pair else array.shape[2:] if array.ndim > 1 else None
    field = Field(array.dtype, row_shape, is_masked=masks.is_masked(array))
    if offsets is None:
        return Column(array, array.shape[1] if array.ndim > 1 else 1, len(array), field, [type(array)])
    first, size = int(offsets[0]), len(offsets) - 1
    array, length = array[first : offsets[-1]], int(offsets[min(size, 1)]) - first
    is_fixed = len(array) == size * length and (np.diff(offsets) == length).all()
    starts = length if is_fixed else offsets - first if first else offsets
    return Column(array, starts, size, field, [type(array)])


def _checked_offsets(key: Hashable, given: Any, rows: int) -> NDArray[Any]:
    offsets = np.asarray(given)
    if offsets.dtype.kind not in "iu" or offsets.ndim != 1 or not offsets.size:
        raise TypeError(f"the offsets of the field {key!r} must be integers on one axis, one more than the samples")
    if offsets[0] < 0 or offsets[-1] > rows or (offsets[1:] < offsets[:-1]).any():
        raise ValueError(f"the offsets of the field {key!r} must never fall, and must lie from 0 to its {rows} rows")
    return offsets
