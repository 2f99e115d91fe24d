"""Puts and accumulates of any values at any index. What must be converted or broadcast is packed a slab at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from osc_rdma._data.access import Access
from osc_rdma._data.array import operators
from osc_rdma._data.array.distribution import Distribution
from osc_rdma._data.array.indexing import resolve
from osc_rdma._data.array.reading import Readable
from osc_rdma._data.array.selection import Selection
from osc_rdma._data.array.selection_transfers import start
from osc_rdma._data.array.slabs import SLAB_BYTES, Slab, slabs


class Writer(NamedTuple):
    """Each method begins its transfers in `access`. They hold no array of the caller's, unless `may_lend`."""

    distribution: Distribution
    own: NDArray[Any]  # this rank's padded block, which the index or the values may be views of
    access: Access
    may_lend: bool

    def put(self, index: Any, values: Any) -> None:
        _, parts = self._parts(index, values)
        for _, selection, (source,) in parts:
            start(self.access, selection, source, None)

    def combine(self, index: Any, values: Any, op: np.ufunc | MPI.Op, fetches: bool) -> NDArray[Any] | None:
        dtype = self.distribution.dtype
        operator = operators.operator_of(op, dtype)
        only_reads = isinstance(op, MPI.Op) and op == MPI.NO_OP
        if only_reads and not fetches:
            raise TypeError("NO_OP is for fetch_op")
        if not only_reads:
            operators.check_operands(values, dtype, op)
        shape, parts = self._parts(index, *([] if only_reads else [values]))
        result = np.empty(shape, dtype) if fetches else None
        for slab, selection, sources in parts:
            source = sources[0] if sources else None
            start(self.access, selection, source, None if result is None else result[slab], operator)
            if source is not None and operators.misses_nans(op, dtype) and (nans := np.isnan(source)).any():
                added = np.where(nans, source, np.full(1, -0.0, dtype))  # adding -0.0 changes nothing
                self.access.hold(added.nbytes)
                start(self.access, selection, added, None, operators.operator_of(np.add, dtype))
        return result

    def swap(self, index: Any, expected: Any, values: Any) -> NDArray[Any]:
        dtype = self.distribution.dtype
        operator = operators.swap_of(dtype)
        operators.check_operands(expected, dtype, None)
        operators.check_operands(values, dtype, None)
        shape, parts = self._parts(index, values, expected)
        result = np.empty(shape, dtype)
        for slab, selection, (source, compare) in parts:
            start(self.access, selection, source, result[slab], operator, compare)
        return result

    def _parts(
        self, index: Any, *operands: Any
    ) -> tuple[tuple[int, ...], Iterator[tuple[Slab, Selection, list[NDArray[Any]]]]]:
        """The selected shape; and each slab with its packed operands. Every mistake is found before the first."""
        index = tuple(map(self._apart, index)) if isinstance(index, tuple) else self._apart(index)
        shape, parts = resolve(self.distribution, index, whole=False)
        packers = [_Packer(self._apart(each), shape, self.distribution.dtype, self) for each in operands]
        return shape, ((slab, selection, [each.pack(slab) for each in packers]) for slab, selection in parts)

    def _apart(self, thing: Any) -> Any:
        return thing.copy() if isinstance(thing, np.ndarray) and np.may_share_memory(thing, self.own) else thing


class _Packer:
    def __init__(self, values: Any, shape: tuple[int, ...], dtype: np.dtype[Any], writer: Writer) -> None:
        self._dtype, self._writer = dtype, writer
        self._filled = np.empty(0, dtype)  # with a single value, for all slabs
        given: Any = values
        is_other = isinstance(values, Readable) and values._distribution is not writer.distribution
        if not (is_other and values.shape == shape):  # which is read a slab at a time
            values = values if isinstance(values, np.ndarray) else writer._apart(_converted(values, dtype))
            given = np.asarray(values)
        while given.ndim > len(shape) and len(given) == 1:
            given = given[0, ...]
        self._is_single = given.size == 1
        try:
            self._values = given if given.shape == shape else np.broadcast_to(given, shape)
        except ValueError:
            raise ValueError(f"could not broadcast input array from shape {values.shape} into shape {shape}") from None
        if given.dtype != dtype and not (given.dtype.kind in "biuf" and dtype.kind in "biufc"):
            for slab in slabs(given.shape, SLAB_BYTES // dtype.itemsize):  # this conversion may fail part of the way
                np.empty(given[slab].shape, dtype)[...] = given[slab]

    def pack(self, slab: Slab) -> NDArray[Any]:
        part: NDArray[Any] = self._values[slab]
        if (
            self._writer.may_lend
            and isinstance(self._values, np.ndarray)
            and part.dtype == self._dtype
            and part.flags.c_contiguous
        ):
            return part
        if part.size <= self._filled.size:
            return self._filled[: part.size]
        self._writer.access.hold(part.size * self._dtype.itemsize)
        packed = np.empty(part.shape, self._dtype)
        packed[...] = part
        if self._is_single:
            self._filled = packed.reshape(-1)
        return packed


def _converted(values: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """As an assignment would. That refuses more NumPy scalars than a cast does."""
    if isinstance(values, np.generic):
        single = np.empty((), dtype)
        single[...] = values
        return single
    return np.asarray(values, dtype)
