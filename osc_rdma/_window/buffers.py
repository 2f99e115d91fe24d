"""The rare paths of reading a buffer: objects without the buffer protocol, and counts that reach past the buffer."""

from __future__ import annotations

import ctypes
import functools
import struct
from typing import Any

import numpy as np
from mpi4py import MPI

from osc_rdma._system.errors import Error
from osc_rdma._transports.cuda import arrays

_DLPACK_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def is_array_like(thing: object) -> bool:
    return hasattr(thing, "__dlpack__") or hasattr(thing, "__cuda_array_interface__")


def foreign_buffer(thing: Any, writable: bool, formats: list[str] | None) -> MPI.buffer | arrays.DeviceBuffer:
    """The memory of a DLPack or CUDA array. Its type code is appended to `formats`, if that is a list."""
    buffer, on_device = arrays.acquire(thing, writable)
    if formats is not None:
        formats.append(_type_code(thing, buffer))
    return arrays.DeviceBuffer(buffer) if on_device else buffer


def _type_code(thing: Any, buffer: MPI.buffer) -> str:
    if type(buffer.obj).__name__ != "PyCapsule":
        return _code(*_split(thing.__cuda_array_interface__["typestr"]))
    name = _capsule_name(buffer.obj)
    tensor = _capsule_pointer(buffer.obj, name) + (32 if name == b"dltensor_versioned" else 0)
    kind, bits, lanes = struct.unpack("BBH", ctypes.string_at(tensor + 20, 4))
    if lanes == 2 and _DLPACK_KINDS.get(kind) == "f":
        return _code("c", bits // 4)
    return _code(_DLPACK_KINDS.get(kind, "") if lanes == 1 else "", bits // 8)


def _split(typestr: str) -> tuple[str, int]:
    return typestr[1], int(typestr[2:])


@functools.cache
def _code(kind: str, size: int) -> str:
    try:
        return np.dtype(f"{kind}{size}").char if kind in _DLPACK_KINDS.values() else "B"
    except TypeError:
        return "B"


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
        start, size = MPI.Get_address(whole), memoryview(whole).nbytes
    except (TypeError, BufferError, ValueError):
        return
    if low < start or high > start + size:
        raise Error(MPI.ERR_BUFFER, f"bytes {low - start}..{high - start} lie outside the local buffer of {size} bytes")


def _base(thing: object) -> object:
    return (
        thing.base
        if isinstance(thing, np.ndarray)
        else thing.obj
        if isinstance(thing, (memoryview, MPI.buffer))
        else None
    )
