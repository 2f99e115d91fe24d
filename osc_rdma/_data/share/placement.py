"""Where the arrays of one object lie in its block. This module needs no MPI.

Arrays that overlap are copied as one span of bytes, and keep their strides. All others are packed, each in its order.
No element of a broadcast is copied twice. Whatever stays a view in these ways also stays read-only, if it was.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from osc_rdma._datatypes.dtypes import canonical
from osc_rdma._memory.view import View

_MOST_GAPS = 2  # a span of several views may be this many times as large as those views, packed

# An array's dtype or its letter, shape, offset and strides, and whether it is writable. A plain tuple pickles fastest.
Place = tuple[Any, tuple[int, ...], int, tuple[int, ...] | None, bool]


class Layout(NamedTuple):
    places: list[Place]  # for each array
    parts: list[tuple[int, NDArray[Any]]]  # by rising offset: what must be written there, in C order
    size: int


def lay_out(arrays: Sequence[NDArray[Any]], alignment: int, apart: Container[int]) -> Layout:
    """The arrays whose numbers are in `apart` overlap no other there."""
    places: dict[int, Place] = {}
    parts, end = [], 0
    for low, high, members in _overlapping(arrays, apart):
        cores: dict[object, tuple[NDArray[Any], list[int]]] = {}
        for number, address in members:
            core = _without_repeats(arrays[number])
            cores.setdefault((address, core.shape, core.strides, core.itemsize), (core, []))[1].append(number)
        packed = sum(core.nbytes for core, _ in cores.values())
        if high - low < (_MOST_GAPS * packed if len(cores) > 1 else packed):
            end += (low - end) % alignment
            parts.append((end, np.asarray(View(low, high - low, [arrays[number] for number, _ in members]))))
            for number, address in members:
                places[number] = place_of(arrays[number], end + address - low, arrays[number].strides)
            end += high - low
            continue
        for core, numbers in cores.values():
            end += -end % alignment
            is_fortran = core.flags.fnc
            parts.append((end, core.T if is_fortran else core))
            for number in numbers:
                array = arrays[number]
                strides = None if array.flags.c_contiguous else _packed_strides(core, array.shape, is_fortran)
                places[number] = place_of(array, end, strides, is_own=len(numbers) == 1 and core is array)
            end += core.nbytes
    return Layout([places[number] for number in range(len(arrays))], parts, end)


def place_of(array: NDArray[Any], offset: int, strides: tuple[int, ...] | None, is_own: bool = False) -> Place:
    dtype = canonical(array.dtype)
    name = dtype.char if dtype.kind in "biufc" and dtype.isbuiltin == 1 else dtype
    return name, array.shape, offset, strides, is_own or array.flags.writeable


def array_at(place: Place, block: NDArray[np.uint8]) -> NDArray[Any]:
    dtype, shape, offset, strides, is_writable = place
    array = np.ndarray(shape, dtype, block, offset, strides)
    if not is_writable:
        array.flags.writeable = False
    return array


def bounds_of(array: NDArray[Any]) -> tuple[int, int, int]:
    """The addresses of its lowest byte, past its highest, and of its first element. It must have one."""
    low = high = address = array.ctypes.data
    if array.flags.forc:
        return low, low + array.nbytes, address
    for length, stride in zip(array.shape, array.strides, strict=True):
        low, high = low + min(stride, 0) * (length - 1), high + max(stride, 0) * (length - 1)
    return low, high + array.itemsize, address


def _overlapping(arrays: Sequence[NDArray[Any]], apart: Container[int]) -> Iterator[tuple[int, int, list[Any]]]:
    """Spans of addresses, each with the number and the address of every array in it."""
    members: list[tuple[int, int]] = []
    start = end = 0
    for (low, high, address), number in sorted((bounds_of(array), number) for number, array in enumerate(arrays)):
        if number in apart:
            yield low, high, [(number, address)]
            continue
        if members and low >= end:
            yield start, end, members
            members = []
        start, end = (start, max(end, high)) if members else (low, high)
        members.append((number, address))
    if members:
        yield start, end, members


def _without_repeats(array: NDArray[Any]) -> NDArray[Any]:
    if array.flags.forc or all(array.strides):
        return array
    core = array[tuple(slice(None if stride else 1) for stride in array.strides)]
    return array if core.shape == array.shape else core


def _packed_strides(core: NDArray[Any], shape: tuple[int, ...], is_fortran: bool) -> tuple[int, ...]:
    strides, step = [0] * core.ndim, core.itemsize
    for axis in range(core.ndim)[:: 1 if is_fortran else -1]:
        strides[axis] = step if core.shape[axis] == shape[axis] else 0
        step *= core.shape[axis]
    return tuple(strides)
