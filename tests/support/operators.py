"""MPI's predefined types and operators, which pairs the standard allows, and their meaning in NumPy."""

from dataclasses import dataclass

import numpy as np
import pytest
from mpi4py import MPI


def _locating(better):
    def combine(held, offered):
        tie_won = (offered["value"] == held["value"]) & (offered["index"] < held["index"])
        return np.where(better(offered["value"], held["value"]) | tie_won, offered, held)

    return combine


MEANINGS = {
    "SUM": np.add,
    "PROD": np.multiply,
    "MAX": np.maximum,
    "MIN": np.minimum,
    "LAND": np.logical_and,
    "LOR": np.logical_or,
    "LXOR": np.logical_xor,
    "BAND": np.bitwise_and,
    "BOR": np.bitwise_or,
    "BXOR": np.bitwise_xor,
    "MAXLOC": _locating(np.greater),
    "MINLOC": _locating(np.less),
    "REPLACE": lambda held, offered: offered,
    "NO_OP": lambda held, offered: held,
}
ARITHMETIC, ORDERING = ("SUM", "PROD"), ("MAX", "MIN")
LOGICAL, BITWISE = ("LAND", "LOR", "LXOR"), ("BAND", "BOR", "BXOR")
LOCATING, MOVING = ("MAXLOC", "MINLOC"), ("REPLACE", "NO_OP")


def combined(operator, held, offered):
    return MEANINGS[operator](held, offered).astype(held.dtype)


@dataclass(frozen=True)
class BasicType:
    name: str
    dtype: np.dtype
    operators: tuple[str, ...]

    @property
    def datatype(self):
        return getattr(MPI, self.name)

    def sample(self, random, count):
        """Values with zeros, ties and both signs, on which every operator is exact."""
        small = random.integers(-3, 4, count)
        if self.dtype.names:
            return np.array(list(zip(small, random.integers(0, 100_000, count), strict=True)), self.dtype)
        if self.name == "LOGICAL" or self.dtype.kind == "b":
            return (small > 0).astype(self.dtype)
        if self.dtype.kind in "iu":
            wide = np.frombuffer(random.bytes(count * self.dtype.itemsize), self.dtype)
            return np.where(random.random(count) < 0.5, wide, small.astype(self.dtype))
        imaginary = 1j * random.integers(-3, 4, count) if self.dtype.kind == "c" else 0
        return (small / 4 + imaginary).astype(self.dtype)


def _family(names, kind, operators):
    """The members that this MPI has. `kind` is a NumPy kind, or for pairs the code of the value."""
    for name in names.split():
        datatype = getattr(MPI, name)
        if datatype == MPI.DATATYPE_NULL or datatype.size == 0:
            continue
        if operators == LOCATING:
            dtype = np.dtype([("value", kind), ("index", "i")], align=True)
        else:
            dtype = np.dtype(f"{kind}{datatype.size}")
        yield BasicType(name, dtype, operators + MOVING)


_INTEGER = ARITHMETIC + ORDERING + BITWISE
BASIC_TYPES = [
    *_family("SIGNED_CHAR SHORT INT LONG LONG_LONG INT8_T INT16_T INT32_T INT64_T", "i", _INTEGER + LOGICAL),
    *_family("UNSIGNED_CHAR UNSIGNED_SHORT UNSIGNED UNSIGNED_LONG UNSIGNED_LONG_LONG", "u", _INTEGER + LOGICAL),
    *_family("UINT8_T UINT16_T UINT32_T UINT64_T", "u", _INTEGER + LOGICAL),
    *_family("AINT OFFSET COUNT INTEGER INTEGER1 INTEGER2 INTEGER4 INTEGER8", "i", _INTEGER),
    *_family("FLOAT DOUBLE LONG_DOUBLE REAL DOUBLE_PRECISION REAL4 REAL8", "f", ARITHMETIC + ORDERING),
    *_family("C_FLOAT_COMPLEX C_DOUBLE_COMPLEX C_LONG_DOUBLE_COMPLEX COMPLEX DOUBLE_COMPLEX", "c", ARITHMETIC),
    *_family("CXX_FLOAT_COMPLEX CXX_DOUBLE_COMPLEX CXX_LONG_DOUBLE_COMPLEX COMPLEX8 COMPLEX16", "c", ARITHMETIC),
    *_family("C_BOOL CXX_BOOL", "b", LOGICAL),
    *_family("LOGICAL", "i", LOGICAL),
    *_family("BYTE", "u", BITWISE),
    *_family("SHORT_INT", "h", LOCATING),
    *_family("INT_INT", "i", LOCATING),
    *_family("LONG_INT", "l", LOCATING),
    *_family("FLOAT_INT", "f", LOCATING),
    *_family("DOUBLE_INT", "d", LOCATING),
    *_family("LONG_DOUBLE_INT", "g", LOCATING),
]


def half_type():
    for datatype in (getattr(MPI, "FLOAT16_T", None), MPI.REAL2):
        try:
            if datatype and datatype.size == 2:
                return datatype
        except MPI.Exception:
            continue
    pytest.skip("this MPI has no 16-bit float")
