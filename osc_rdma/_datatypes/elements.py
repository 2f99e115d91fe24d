"""Predefined datatypes and operators, by the numbers that the kernels know them by (see kernels.h)."""

from __future__ import annotations

import contextlib
import functools
import string
from typing import Any

import numpy as np
from mpi4py import MPI

Element = tuple[int, int]  # the type, and for a pair the type of its index
MIXED: Element = (0, 0)
_FIRST_USER_DTYPE = 256  # NPY_USERDEF; dtypes of the newer interface have the number -1

OPERATOR_NAMES = "SUM PROD MIN MAX BAND BOR BXOR LAND LOR LXOR MINLOC MAXLOC REPLACE NO_OP".split()
OPERATORS: list[MPI.Op] = [getattr(MPI, name) for name in OPERATOR_NAMES]
_TYPES = "none i1 i2 i4 i8 i16 u1 u2 u4 u8 b1 b2 b4 b8 b16 f2 brain f4 f8 long quad c4 c8 c16 clong cquad".split()
BFLOAT16 = _TYPES.index("brain")

# A letter stands for the type of that kind and of the datatype's size. The first datatype of a type represents it.
_NAMED = {
    "i": "INT8_T INT16_T INT32_T INT64_T SIGNED_CHAR SHORT INT LONG LONG_LONG AINT OFFSET COUNT CHAR WCHAR CHARACTER "
    "INTEGER INTEGER1 INTEGER2 INTEGER4 INTEGER8 INTEGER16",
    "u": "UINT8_T UINT16_T UINT32_T UINT64_T BYTE PACKED UNSIGNED_CHAR UNSIGNED_SHORT UNSIGNED UNSIGNED_LONG "
    "UNSIGNED_LONG_LONG",
    "b": "C_BOOL CXX_BOOL LOGICAL LOGICAL1 LOGICAL2 LOGICAL4 LOGICAL8 LOGICAL16",
    "f": "FLOAT DOUBLE FLOAT16_T FLOAT32_T FLOAT64_T REAL DOUBLE_PRECISION REAL2 REAL4 REAL8 REAL16",
    "c": "C_FLOAT_COMPLEX C_DOUBLE_COMPLEX CXX_FLOAT_COMPLEX CXX_DOUBLE_COMPLEX COMPLEX DOUBLE_COMPLEX COMPLEX4 "
    "COMPLEX8 COMPLEX16 COMPLEX32",
    "brain": "BFLOAT16_T",
    "long": "LONG_DOUBLE",
    "clong": "C_LONG_DOUBLE_COMPLEX CXX_LONG_DOUBLE_COMPLEX",
}
_PAIRS = {
    "SHORT_INT": MPI.SHORT,
    "INT_INT": MPI.INT,
    "LONG_INT": MPI.LONG,
    "FLOAT_INT": MPI.FLOAT,
    "DOUBLE_INT": MPI.DOUBLE,
    "LONG_DOUBLE_INT": MPI.LONG_DOUBLE,
}
# mpi4py has no names for Fortran's pairs, but their handles can come from other languages.
_FORTRAN_PAIRS = {"MPI_2INTEGER": MPI.INTEGER, "MPI_2REAL": MPI.REAL, "MPI_2DOUBLE_PRECISION": MPI.DOUBLE_PRECISION}
_F90_KINDS = {"F90_INTEGER": "i", "F90_REAL": "f", "F90_COMPLEX": "c"}


def sized_type(kind: str, size: int) -> int:
    name = {"f16": "quad", "c32": "cquad"}.get(f"{kind}{size}", f"{kind}{size}") if len(kind) == 1 else kind
    return _TYPES.index(name) if name in _TYPES else 0


def is_user_defined(dtype: np.dtype[Any]) -> bool:
    """The `kind` and `char` of such a dtype say nothing: an 8-bit float of ml_dtypes has a complex type's letter."""
    return not 0 <= dtype.num < _FIRST_USER_DTYPE


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.name == "bfloat16" and dtype.itemsize == 2 and dtype.isnative


def type_of_dtype(dtype: np.dtype[Any]) -> int:
    """The kernels' number for a NumPy dtype; 0 if there is none."""
    if is_bfloat16(dtype):
        return BFLOAT16
    if is_user_defined(dtype) or not dtype.isnative:
        return 0
    return sized_type({"g": "long", "G": "clong"}.get(dtype.char, dtype.kind), dtype.itemsize)


@functools.cache
def _named_datatypes() -> dict[int, tuple[str, MPI.Datatype]]:
    """With their kinds, by handle. Their sizes are asked only at need: for an optional one, some MPIs end the job."""
    named: dict[int, tuple[str, MPI.Datatype]] = {}
    for kind, names in _NAMED.items():
        for datatype in filter(None, (getattr(MPI, name, None) for name in names.split())):
            named.setdefault(datatype.handle, (kind, datatype))
    return named


def named_type(datatype: MPI.Datatype) -> int:
    """The kernels' number for a named datatype that is no pair; 0 if there is none."""
    with contextlib.suppress(KeyError, MPI.Exception):  # or an optional type that this MPI was built without
        return datatype.size and sized_type(_named_datatypes()[datatype.handle][0], datatype.size)
    return 0


@functools.cache
def _representative(number: int) -> MPI.Datatype:
    """Null if there is none."""
    kind = {"quad": "f", "cquad": "c"}.get(_TYPES[number], _TYPES[number].rstrip(string.digits))
    candidates = (datatype for its_kind, datatype in _named_datatypes().values() if its_kind == kind)
    return next((datatype for datatype in candidates if named_type(datatype) == number), MPI.DATATYPE_NULL)


def basic_type(datatype: MPI.Datatype) -> int:
    """The kernels' number for a predefined datatype that is no pair; 0 if there is none."""
    if datatype.is_named:
        return named_type(datatype)
    _, combiner, arguments = datatype.decode()
    kind = _F90_KINDS[combiner]
    # A real of 16 bytes is C's long double if that is precise enough, and otherwise quadruple precision.
    if datatype.size == {"f": 16, "c": 32}.get(kind) and arguments["p"] <= np.finfo(np.longdouble).precision:
        kind = "long" if kind == "f" else "clong"
    return sized_type(kind, datatype.size)


def pair_members(datatype: MPI.Datatype) -> tuple[MPI.Datatype, MPI.Datatype] | None:
    """The value and the index of a predefined datatype, if it is a pair."""
    if not datatype.is_named:
        _, combiner, arguments = datatype.decode()
        return (arguments["value"], arguments["index"]) if combiner == "VALUE_INDEX" else None
    for name, value in _PAIRS.items():
        if datatype == getattr(MPI, name):
            return value, MPI.INT
    member = None if named_type(datatype) else _FORTRAN_PAIRS.get(datatype.Get_name())
    return (member, member) if member else None


def has_datatype(number: int) -> bool:
    return bool(_representative(number))


@functools.cache
def datatype_of(element: Element) -> MPI.Datatype:
    """A predefined datatype that stands for `element`."""
    value, index = element
    if not index:
        return _representative(value)
    for name, member in _PAIRS.items():
        if (named_type(member), named_type(MPI.INT)) == element:
            pair: MPI.Datatype = getattr(MPI, name)
            return pair
    return MPI.Datatype.Get_value_index(datatype_of((value, 0)), datatype_of((index, 0)))


def describe(element: Element) -> str:
    if element == MIXED:
        return "mixed types"
    if not has_datatype(element[0]):
        return "bfloat16" if element[0] == BFLOAT16 else _TYPES[element[0]]
    return datatype_of(element).Get_name() or "pairs"
