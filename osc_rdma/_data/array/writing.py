"""Puts and accumulates of any values at any index. What must be converted or broadcast is packed a slab at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from osc_rdma._data.access import Access
from osc_rdma._data.array import operators
from osc_rdma._data.array.device_block import DeviceBlock
from osc_rdma._data.array.distribution import Distribution
from osc_rdma._data.array.fast_path import FastPath
from osc_rdma._data.array.indexing import resolve
from osc_rdma._data.array.reading import Pending, Readable, unwrapped
from osc_rdma._data.array.selection import Selection
from osc_rdma._data.array.selection_transfers import start
from osc_rdma._data.array.slabs import SLAB_BYTES, Slab, slabs
from osc_rdma._data.array.write_buffer import LARGEST_DEFERRED, WriteBuffer
from osc_rdma._data.libraries import Library, library_of, on_host
from osc_rdma._data.ranks import RankOwners
from osc_rdma._system.package_lock import locked_methods

Op = np.ufunc | MPI.Op


@locked_methods
class Writable(Readable):
    """The general case of the calls that write. If one `overlaps`, it returns a `Pending`."""

    _buffer: WriteBuffer

    def _put(self, index: Any, values: Any, overlaps: bool = False) -> Any:
        return self._write(index, [self._operand(values)], None, False, overlaps)

    def _combine(self, index: Any, values: Any, op: Op, fetches: bool, overlaps: bool = False) -> Any:
        negates, op = op is np.subtract, operators.as_addition(op, self.dtype)
        operator = operators.operator_of(op, self.dtype)
        if isinstance(op, MPI.Op) and op == MPI.NO_OP:
            if not fetches:
                raise TypeError("NO_OP is for fetch_op")
            return self._write(index, [], operator, fetches, overlaps)
        adds_nans = operators.misses_nans(op, self.dtype)
        values = self._operand(values, not (adds_nans or (negates and self.dtype.kind == "u")))
        if library_of(values) is None:
            operators.check_operands(values, self.dtype, op)
        if (
            self._device
            and not (fetches or adds_nans)
            and self._scatter(self._device, index, values, operator, negates)
        ):
            return Pending(self._device) if overlaps else None
        return self._write(index, [values], operator, fetches, overlaps, adds_nans, negates)

    def _swap(self, index: Any, expected: Any, values: Any) -> Any:
        operator = operators.swap_of(self.dtype)
        expected, values = self._operand(expected, False), self._operand(values, False)
        operators.check_operands(expected, self.dtype, None)
        operators.check_operands(values, self.dtype, None)
        return self._write(index, [values, expected], operator, True, False)

    def _operand(self, values: Any, may_stay: bool = True) -> Any:
        """Values stay on a GPU if their library converts them as NumPy would, with nothing to check."""
        if type(values) is np.ndarray or (library := library_of(values)) is None:
            return values._on_host() if isinstance(values, Readable) else values
        if may_stay and library.is_on_gpu and operators.converts_plainly(library.dtype_of(values), self.dtype):
            return library.plain(values)
        return library.to_numpy(values)

    def _scatter(self, device: DeviceBlock, index: Any, values: Any, operator: tuple[int, int], negates: bool) -> bool:
        """By one launch, in stream order; or return False."""
        library, given = self._library, library_of(values)
        assert library
        if given not in (library, None) or isinstance(values, Readable) or not (picked := device.pick(index, operator)):
            return False
        if negates and given is None:
            values, negates = np.negative(_converted(values, self.dtype)), False
        self._buffer.settle()
        values = self._in_library(library, values, picked.shape)
        device.launch(picked, _packed(library, values, self.dtype, True, negates), operator)
        return True

    def _in_library(self, library: Library, values: Any, shape: tuple[int, ...]) -> Any:
        """An `_operand`, broadcast, as an array of the library that is no view of the block."""
        if library_of(values) is not library:
            values = self._apart(_converted(on_host(values), self.dtype))
            if values.ndim or values.dtype.kind == "u":  # PyTorch takes no number from 2**63
                values = library.from_numpy(values)
            else:  # with no copy for the host to wait for
                values = library.assign(library.empty((), self.dtype), values.item())
        elif self._overlaps_own(values):
            values = library.copy(values)
        return _broadcast(library, values, shape)

    def _write(
        self,
        index: Any,
        operands: list[Any],
        operator: Any,
        fetches: bool,
        overlaps: bool,
        adds_nans: bool = False,
        negates: bool = False,
    ) -> Any:
        """Every mistake is found before the first transfer."""

        def begin(selection: Selection, source: Any, fetched: Any, operator: Any, compare: Any = None) -> None:
            if not (may_defer and type(source) is np.ndarray and self._buffer.defer(selection, source, operator)):
                self._buffer.settle()
                start(access, selection, source, fetched, operator, compare)

        if self._device:
            self._device.wait()
        access, dtype, library, index = self._owners.begin(overlaps), self.dtype, self._library, on_host(index)
        index = tuple(map(self._apart, index)) if isinstance(index, tuple) else self._apart(index)
        shape, parts = resolve(self._distribution, index, whole=False)
        may_defer = not (fetches or overlaps) and math.prod(shape) * dtype.itemsize <= LARGEST_DEFERRED
        packers = [_packer(each, shape, self, access, not (overlaps or negates), negates) for each in operands]
        result = (library or np).empty(shape, dtype) if fetches else None
        for slab, selection in parts if math.prod(shape) else ():
            source, compare, *_ = *(pack(slab) for pack in packers), None, None
            fetched = None if result is None else library.operand(result[slab], True) if library else result[slab]
            begin(selection, source, fetched, operator, compare)
            if adds_nans and source is not None and (nans := np.isnan(source)).any():
                added = np.where(nans, source, np.full(1, -0.0, dtype))  # adding -0.0 changes nothing
                access.hold(added.nbytes)
                begin(selection, added, None, operators.operator_of(np.add, dtype))
        if overlaps:
            return Pending(access)
        access.wait()
        return None if result is None else unwrapped(result)

    def _apart(self, thing: Any) -> Any:
        return thing.copy() if isinstance(thing, np.ndarray) and self._overlaps_own(thing) else thing


class Alias(Writable, FastPath):
    """An array's memory, indexed by another distribution. It knows nothing of that array's batches."""

    def __init__(self, distribution: Distribution, owners: RankOwners) -> None:
        self._connect(distribution, owners)


def _packer(
    values: Any, shape: tuple[int, ...], array: Writable, access: Access, may_lend: bool, negates: bool
) -> Callable[[Slab], Any]:
    if type(values) is np.ndarray or (library := library_of(values)) is None:
        return _Packer(values, shape, array, access, may_lend, negates).pack
    whole = _broadcast(library, library.copy(values) if array._overlaps_own(values) else values, shape)

    def pack_on_gpu(slab: Slab) -> Any:
        access.hold(math.prod((part := whole[slab]).shape) * array.dtype.itemsize)
        return library.operand(_packed(library, part, array.dtype, may_lend, negates), False)

    return pack_on_gpu


def _broadcast(library: Any, values: Any, shape: tuple[int, ...]) -> Any:
    """As an assignment would. `library` is NumPy or a `Library`."""
    given = values
    while given.ndim > len(shape) and len(given) == 1:
        given = given[0, ...]
    try:
        return given if given.shape == shape else library.broadcast_to(given, shape)
    except (ValueError, RuntimeError):  # PyTorch raises the latter
        raise ValueError(
            f"could not broadcast input array from shape {tuple(values.shape)} into shape {shape}"
        ) from None


def _packed(library: Library, values: Any, dtype: np.dtype[Any], may_lend: bool, negates: bool) -> Any:
    packed = library.packed(values, values.shape, dtype)
    return library.negated(packed) if negates else packed if may_lend or packed is not values else library.copy(packed)


class _Packer:
    """What it packs is no array of the caller's, unless `may_lend`."""

    def __init__(
        self, values: Any, shape: tuple[int, ...], array: Writable, access: Access, may_lend: bool, negates: bool
    ) -> None:
        dtype = array.dtype
        self._dtype, self._access, self._negates = dtype, access, negates
        self._filled = np.empty(0, dtype)  # with a single value, for all slabs
        given: Any = values
        is_other = isinstance(values, Readable) and values._distribution is not array._distribution
        if not (is_other and values.shape == shape):  # which is read a slab at a time
            values = array._apart(values if isinstance(values, np.ndarray) else _converted(values, dtype))
            given = np.asarray(values)
        self._is_single, self._may_lend = given.size == 1, may_lend and isinstance(given, np.ndarray)
        self._values = _broadcast(np, given, shape)
        if given.dtype != dtype and not (given.dtype.kind in "biuf" and dtype.kind in "biufc"):
            for slab in slabs(given.shape, SLAB_BYTES // dtype.itemsize):  # this conversion may fail part of the way
                np.empty(given[slab].shape, dtype)[...] = given[slab]

    def pack(self, slab: Slab) -> NDArray[Any]:
        part: NDArray[Any] = self._values[slab]
        if self._may_lend and part.dtype == self._dtype and part.flags.c_contiguous:
            return part
        if part.size <= self._filled.size:
            return self._filled[: part.size]
        self._access.hold(part.size * self._dtype.itemsize)
        packed = np.empty(part.shape, self._dtype)
        packed[...] = part
        if self._negates:
            np.negative(packed, out=packed)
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
