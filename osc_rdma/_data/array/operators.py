"""NumPy's ufuncs and dtypes, and MPI's operators, by the numbers that the kernels know them by."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from mpi4py import MPI

from osc_rdma._data.array import selection_transfers
from osc_rdma._data.array.reading import Readable
from osc_rdma._data.array.slabs import SLAB_BYTES, slabs
from osc_rdma._datatypes import elements

_UFUNCS = {
    np.add: "SUM",
    np.multiply: "PROD",
    np.minimum: "MIN",
    np.maximum: "MAX",
    np.bitwise_and: "BAND",
    np.bitwise_or: "BOR",
    np.bitwise_xor: "BXOR",
    np.logical_and: "LAND",
    np.logical_or: "LOR",
    np.logical_xor: "LXOR",
}
OPS: tuple[np.ufunc | MPI.Op, ...] = (*_UFUNCS, *elements.OPERATORS, np.subtract)  # all that `op` may be
_ON_BOOLEANS = {"SUM": "LOR", "MAX": "LOR", "BOR": "LOR", "PROD": "LAND", "MIN": "LAND", "BAND": "LAND", "BXOR": "LXOR"}
_MODULAR = "SUM", "PROD", "BAND", "BOR", "BXOR"  # give the same bits whether an integer is wrapped before or after
_OF_TRUTHS = "LAND", "LOR", "LXOR", "REPLACE"  # give the same boolean whether an integer is made one before or after


def operator_of(op: np.ufunc | MPI.Op, dtype: np.dtype[Any]) -> tuple[int, int]:
    return _named(_name_of(op), dtype)


def as_addition(op: np.ufunc | MPI.Op, dtype: np.dtype[Any]) -> np.ufunc | MPI.Op:
    """No kernel subtracts. For `np.subtract` the caller adds, with operands that it has converted and then negated."""
    if op is np.subtract and dtype.kind == "b":
        raise TypeError("booleans cannot be subtracted: use np.logical_xor")
    return np.add if op is np.subtract else op


def ufunc_of(op: np.ufunc | MPI.Op) -> np.ufunc:
    """For a reduction, which NumPy computes."""
    if isinstance(op, np.ufunc):
        return op
    name = _name_of(op) if isinstance(op, MPI.Op) else None
    if name not in _UFUNCS.values():
        raise TypeError(f"op must be a ufunc of NumPy's, or an MPI.Op that one stands for, not {name or repr(op)}")
    return next(ufunc for ufunc in _UFUNCS if _UFUNCS[ufunc] == name)


def _name_of(op: np.ufunc | MPI.Op) -> str:
    if isinstance(op, np.ufunc) and op in _UFUNCS:
        return _UFUNCS[op]
    if isinstance(op, MPI.Op) and op in elements.OPERATORS:
        return elements.OPERATOR_NAMES[elements.OPERATORS.index(op)]
    known = ", ".join(ufunc.__name__ for ufunc in OPS if isinstance(ufunc, np.ufunc))
    raise TypeError(f"op must be a predefined MPI.Op or one of NumPy's {known}, not {op!r}")


def misses_nans(op: np.ufunc | MPI.Op, dtype: np.dtype[Any]) -> bool:
    """Whether the kernels pass over a NaN among the values, where NumPy keeps it."""
    return (op is np.minimum or op is np.maximum) and is_float(dtype)


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or elements.is_bfloat16(dtype)


@functools.cache
def converts_plainly(given: np.dtype[Any], dtype: np.dtype[Any]) -> bool:
    """Whether any library on a GPU has `dtype`, and every value becomes one of that: exactly, or as a rounded float."""
    is_common = dtype.isnative and dtype.char in "?bhilBHILefdFD" and not elements.is_user_defined(dtype)
    return given == dtype or (is_common and (np.can_cast(given, dtype) or (is_float(given) and is_float(dtype))))


def swap_of(dtype: np.dtype[Any]) -> tuple[int, int]:
    """Floats are compared by their bits, as unsigned integers."""
    if not (dtype.kind in "biu" or is_float(dtype)) or dtype.itemsize > 8:
        raise TypeError(f"compare_swap needs booleans, integers or floats of at most 8 bytes, not {dtype}")
    return selection_transfers.SWAP_IF_EQUAL, elements.sized_type("u", dtype.itemsize)


def integer_range(dtype: np.dtype[Any]) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def check_operands(values: Any, dtype: np.dtype[Any], op: np.ufunc | MPI.Op | None) -> None:
    """The kernels compute in `dtype`. Refuse operands whose conversion would change the result. A swap has no `op`."""
    given: Any = values if isinstance(values, Readable) else np.asarray(values)
    if not given.size:
        return
    given_dtype = np.dtype(int) if given.dtype.hasobject and isinstance(values, int) else given.dtype  # of any size
    is_array = isinstance(values, (np.ndarray, Readable))
    bounds = _bounds(given_dtype, dtype, "" if op is None else _name_of(op), is_array)
    if bounds is None:
        return
    slabs_of_other = (given[slab] for slab in slabs(given.shape, SLAB_BYTES // given.dtype.itemsize))
    for part in slabs_of_other if isinstance(given, Readable) else [given]:
        for extreme in (int(part.min()), int(part.max())):
            if not bounds[0] <= extreme <= bounds[1]:
                raise OverflowError(f"the operand {extreme} is out of bounds for {dtype}")


@functools.cache
def _bounds(given: np.dtype[Any], dtype: np.dtype[Any], name: str, is_array: bool) -> tuple[int, int] | None:
    """Within which the operands must lie, or None if any will do."""
    if not (given.kind in "iu" and dtype.kind in "biu"):
        if np.can_cast(given, dtype, "same_kind"):
            return None
        raise TypeError(f"cannot cast values from {given!r} to {dtype!r} according to the rule 'same_kind'")
    harmless = _OF_TRUTHS if dtype.kind == "b" else _MODULAR if is_array else ()
    return None if name in harmless or (is_array and np.can_cast(given, dtype)) else integer_range(dtype)


@functools.cache
def _named(name: str, dtype: np.dtype[Any]) -> tuple[int, int]:
    op = elements.OPERATOR_NAMES.index(_ON_BOOLEANS.get(name, name) if dtype.kind == "b" else name)
    number = elements.type_of_dtype(dtype)
    if not selection_transfers.is_defined(op, number):
        raise TypeError(f"the operator {name} is not defined on arrays of {dtype}")
    return op, number
