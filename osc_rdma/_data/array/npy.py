"""The header of NumPy's `.npy` format."""

from __future__ import annotations

import io
import math
import os
import struct
import tokenize
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.lib import format as npy

_LONGEST = 262144  # bytes of a header


class Header(NamedTuple):
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype[Any]
    size: int  # bytes, up to the values


def encode(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    """For values in C order. With its names escaped, no dtype needs version 3."""
    text = ascii({"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}).encode()
    version, length = (1, struct.Struct("<H")) if len(text) < 65000 else (2, struct.Struct("<I"))
    text += b" " * (-(npy.MAGIC_LEN + length.size + len(text) + 1) % npy.ARRAY_ALIGN) + b"\n"
    return bytes(npy.magic(version, 0) + length.pack(len(text)) + text)


def read(file: BinaryIO) -> Header:
    """Raise a ValueError that says why, unless this is a whole `.npy` file."""
    head = file.read(_LONGEST)
    if not head.startswith(npy.MAGIC_PREFIX):
        raise ValueError(f"it is not a .npy file: {f'it begins with {head[:8]!r}' if head else 'it is empty'}")
    version = tuple(head[len(npy.MAGIC_PREFIX) : npy.MAGIC_LEN])
    start = npy.MAGIC_LEN + (2 if version == (1, 0) else 4)
    size = start + int.from_bytes(head[npy.MAGIC_LEN : start], "little")
    if len(version) == 2 and version not in ((1, 0), (2, 0), (3, 0)):
        raise ValueError(f"its version {version[0]}.{version[1]} of the .npy format is unknown")
    if size > len(head):
        raise ValueError("its header is truncated" if len(head) < _LONGEST else f"its header has over {_LONGEST} bytes")
    try:
        # The versions differ only in the length's width and the encoding. NumPy has no public reader for the third.
        text = head[start:size].decode("utf8" if version == (3, 0) else "latin1").encode("ascii", "backslashreplace")
        as_second = io.BytesIO(struct.pack("<I", len(text)) + text)
        header = Header(*npy.read_array_header_2_0(as_second, max_header_size=len(text)), size)
    except (ValueError, TypeError, IndexError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        raise ValueError(f"its header is malformed: {str(error)[:200]}") from None
    if header.dtype.hasobject:
        raise ValueError("it holds pickled Python objects")
    needed, actual = size + math.prod(header.shape) * header.dtype.itemsize, os.fstat(file.fileno()).st_size
    if actual < needed:
        raise ValueError(f"it is truncated: it has {actual} bytes, and the shape {header.shape} needs {needed}")
    return header
