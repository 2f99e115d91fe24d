"""The rare paths of reading a buffer: objects without a `memoryview`, and counts that reach past the buffer."""

from __future__ import annotations

import functools
import sys
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from osc_rdma._datatypes import elements
from osc_rdma._memory.device import driver
from osc_rdma._memory.device.foreign import DeviceBuffer
from osc_rdma._system.errors import Error

_DLPACK_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_DLPACK_BFLOAT16 = 4, 16, 1  # the code, bits and lanes
_NATIVE_ORDERS = "|", "=", "<" if sys.byteorder == "little" else ">"


class Unnamed(NamedTuple):
    """In place of the type code, for elements that have no MPI datatype."""

    name: str


BFLOAT16 = Unnamed("bfloat16")


def plain_buffer(array: np.ndarray[Any, Any], writable: bool, formats: list[str | Unnamed] | None) -> MPI.buffer | None:
    """The memory of an array that gives no `memoryview`, or None. Its type code is appended to any `formats`."""
    if array.dtype.hasobject or not (formats is None or elements.is_user_defined(array.dtype)):
        return None
    if formats is not None:
        formats.append(BFLOAT16 if elements.is_bfloat16(array.dtype) else Unnamed(array.dtype.name))
    return MPI.buffer.frombuffer(array, not writable)  # which asks for no format


@functools.cache
def code_of(element: tuple[int, int, int] | str) -> str | Unnamed:
    """The type code for DLPack's type, or for a `typestr`."""
    return _interface_code(element) if isinstance(element, str) else _dlpack_code(*element)


def _interface_code(typestr: str) -> str | Unnamed:
    if typestr[0] not in _NATIVE_ORDERS:
        raise BufferError(f"__cuda_array_interface__: typestr {typestr!r} with non-native byte order")
    return _code(typestr[1], int(typestr[2:])) or Unnamed(f"typestr {typestr!r}")


def _dlpack_code(number: int, bits: int, lanes: int) -> str | Unnamed:
    if (number, bits, lanes) == _DLPACK_BFLOAT16:
        return BFLOAT16
    kind, code = _DLPACK_KINDS.get(number, ""), None
    size, spare_bits = divmod(bits, 8)
    if lanes == 1 and not spare_bits:
        code = _code(kind, size)
    elif lanes == 2 and kind == "f" and not spare_bits:
        code = _code("c", 2 * size)
    return code or Unnamed(f"DLPackType(code={number}, bits={bits}, lanes={lanes})")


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


def check_reach(thing: Any, owner: object, low: int, high: int) -> None:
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
        elif isinstance(owner, DeviceBuffer):  # a fault in a kernel would end all work on the device
            with driver.within(owner.gpu.context):
                start, size = map(int, driver.call("cuMemGetAddressRange", owner.address))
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
