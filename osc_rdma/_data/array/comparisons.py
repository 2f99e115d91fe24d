"""Comparing a spread array with values would read all of it, so that is refused. This module needs no MPI.

Lists and weak containers find an array by `==`, though, and that must keep working.
"""

from __future__ import annotations

import datetime
import numbers
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike, NDArray

_VALUES = numbers.Number, Sequence, datetime.date, datetime.timedelta


class Equality:
    """Of two spread arrays. Its truth is whether they are one object; as an array or an index, it is NumPy's result."""

    def __init__(self, ufunc: np.ufunc, left: Any, right: Any) -> None:
        self._ufunc, self._left, self._right = ufunc, left, right

    def __bool__(self) -> bool:
        return (self._left is self._right) == (self._ufunc is np.equal)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self._ufunc(self._left[...], self._right[...]), dtype)


def equality(ufunc: np.ufunc, array: object, other: object, is_spread: bool) -> Any:
    if is_spread:
        return Equality(ufunc, array, other)
    if isinstance(other, _VALUES) or hasattr(other, "__array__"):
        refuse_comparison(array, other)
    return NotImplemented


def refuse_comparison(array: object, other: object) -> NoReturn:
    raise TypeError("a GlobalArray cannot be compared: compare `a.local`, or `a[:]`, which reads all of it")
