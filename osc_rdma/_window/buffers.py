"""The rare paths of reading a buffer: objects without a `memoryview`, and counts that reach past the buffer."""

from __future__ import annotations

import functools
import sys
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from osc_rdma._datatypes import elements
from osc_rdma._memory.device import arrays
from osc_rdma._system.errors import Error

_DLPACK_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_DLPACK_BFLOAT16 = arrays.DLPackType(code=4, bits=16, lanes=1)
_NATIVE_ORDERS = "|", "=", "<" if sys.byteorder == "little" else ">"


class Unnamed(NamedTuple):
    """In place of the type code, for elements that have no MPI datatype."""

    name: str


BFLOAT16 = Unnamed("bfloat16")


def is_array_like(thing: object) -> bool:
    return hasattr(thing, "__dlpack__") or hasattr(thing, "__cuda_array_interface__")


def foreign_buffer(thing: Any, writable: bool, formats: list[str | Unnamed] | None) -> MPI.buffer | arrays.DeviceBuffer:
    """The memory of an array that gives no `memoryview`. Its type code is appended to `formats`, if that is a list."""
    is_plain_data = isinstance(thing, np.ndarray) and not thing.dtype.hasobject
    if is_plain_data and (formats is None or elements.is_user_defined(thing.dtype)):
        if formats is not None:
            formats.append(BFLOAT16 if elements.is_bfloat16(thing.dtype) else Unnamed(thing.dtype.name))
        return MPI.buffer.frombuffer(thing, not writable)  # which asks for no format
    buffer, described = arrays.acquire(thing, writable)
    if formats is not None:
        formats.append(_interface_code(described) if isinstance(described, str) else _dlpack_code(described))
    return buffer


@functools.cache
def _interface_code(typestr: str) -> str | Unnamed:
    if typestr[0] not in _NATIVE_ORDERS:
        raise BufferError(f"__cuda_array_interface__: typestr {typestr!r} with non-native byte order")
    return _code(typestr[1], int(typestr[2:])) or Unnamed(f"typestr {typestr!r}")


@functools.cache
def _dlpack_code(described: arrays.DLPackType) -> str | Unnamed:
    if described == _DLPACK_BFLOAT16:
        return BFLOAT16
    kind, code = _DLPACK_KINDS.get(described.code, ""), None
    size, spare_bits = divmod(described.bits, 8)
    if described.lanes == 1 and not spare_bits:
        code = _code(kind, size)
    elif described.lanes == 2 and kind == "f" and not spare_bits:
        code = _code("c", 2 * size)
    return code or Unnamed(str(described))


def _code(kind: str, size: int) -> str | None:
    try:
        return np.dtype(f"{kind}{size}").char if kind in _DLPACK_KINDS.values() else None
    except TypeError:
        return None


def datatype_of(code: object) -> MPI.Datatype:
    """The datatype for a type code, as mpi4py maps them."""
    try:
        if isinstance(code, str):
            return MPI.Datatype.fromcode(code)
    except ValueError:
        pass
    hash(code)
    raise KeyError(f"cannot map {code!r} to MPI datatype")


def datatype_of_format(text: str) -> MPI.Datatype:
    if text[0] == ">":
        raise BufferError(f"format string {text!r} with non-native byte order")
    return datatype_of(text[1:] if text[0] in "@<" else text)


def check_reach(thing: Any, low: int, high: int) -> None:
    """A datatype may reach outside a slice, as a column's does, but not outside the memory that it is part of."""
    whole = thing
    while (base := _base(whole)) is not None:
        whole = base
    if whole is None or whole is MPI.BOTTOM or (isinstance(whole, MPI.buffer) and not whole.nbytes):
        if low < 4096:
            raise Error(MPI.ERR_BUFFER, f"address {low:#x} is no memory: absolute addresses were expected")
        return
    try:
        if isinstance(whole, np.ndarray) and not whole.flags.owndata:
            return  # a view of memory whose extent nobody here knows
        if hasattr(whole, "untyped_storage"):  # PyTorch's tensor
            start, size = whole.untyped_storage().data_ptr(), whole.untyped_storage().nbytes()
        else:
            start = MPI.Get_address(whole)
            size = whole.nbytes if isinstance(whole, np.ndarray) else memoryview(whole).nbytes
    except (TypeError, BufferError, ValueError):
        return
    if low < start or high > start + size:
        raise Error(MPI.ERR_BUFFER, f"bytes {low - start}..{high - start} lie outside the local buffer of {size} bytes")


def _base(thing: object) -> object:
    if isinstance(thing, np.ndarray):
        return thing.base
    return thing.obj if isinstance(thing, (memoryview, MPI.buffer)) else None
