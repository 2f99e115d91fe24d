"""NumPy's functions that one process can call on a global array in bounded memory. This module needs no MPI.

Each has the signature of NumPy's own. Reductions read a slab at a time.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from osc_rdma._data.array.slabs import SLAB_BYTES, slabs

if TYPE_CHECKING:
    from osc_rdma._data.array.reading import Readable


def bounded_form(function: Callable[..., Any], a: Readable) -> Callable[..., Any] | None:
    """None if there is none, or if all of the array is no more than a slab."""
    return _BOUNDED.get(function) if a.nbytes > SLAB_BYTES or function is np.take else None


def reduced_axes(axis: Any, ndim: int) -> tuple[int, ...]:
    """Raise NumPy's errors."""
    lengths = np.add.reduce(np.empty((0,) * ndim, np.uint8), axis, keepdims=True).shape
    return tuple(number for number, length in enumerate(lengths) if length)


def _reduce(
    op: np.ufunc,
    a: Readable,
    axis: Any = None,
    dtype: Any = None,
    out: NDArray[Any] | None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    axes, mask = reduced_axes(axis, a.ndim), np.broadcast_to(where, a.shape)
    shape = tuple(1 if number in axes else length for number, length in enumerate(a.shape))
    kind = op.reduce(np.zeros(1, a.dtype), dtype=dtype, keepdims=True).dtype
    # Many slabs may be added to each element of a small result, whose errors would pile up in narrow floats.
    is_widened = op is np.add and kind.kind in "fc" and math.prod(shape) * kind.itemsize <= SLAB_BYTES
    result = np.empty(shape, np.promote_types(kind, np.float64) if is_widened else kind)
    for slab in slabs(a.shape, SLAB_BYTES // max(a.dtype.itemsize, kind.itemsize)):
        is_first = not any(slab[number].start for number in axes)
        options = {} if initial is None or not (is_first or op.identity is None) else {"initial": initial}
        part = op.reduce(a.take(slab[:-1]), axes, dtype, keepdims=True, where=where is True or mask[slab], **options)
        place = result[tuple(slice(None) if number in axes else each for number, each in enumerate(slab))]
        place[...] = part if is_first else op(place, part)
    return _delivered(result.astype(kind, copy=False).squeeze(() if keepdims else axes), out)


def _without_dtype(op: np.ufunc, a: Readable, axis: Any = None, *others: Any, **named: Any) -> Any:
    return _reduce(op, a, axis, None, *others, **named)


def _mean(
    a: Readable,
    axis: Any = None,
    dtype: Any = None,
    out: NDArray[Any] | None = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Any:
    is_half = dtype is None and a.dtype == np.float16
    summed_as = dtype or (np.float64 if a.dtype.kind in "biu" else np.float32 if is_half else None)
    total = np.asarray(_reduce(np.add, a, axis, summed_as, keepdims=keepdims, where=where))
    if where is True:
        count = np.intp(math.prod(a.shape[number] for number in reduced_axes(axis, a.ndim)))
    else:
        count = np.broadcast_to(where, a.shape).sum(axis, np.intp, keepdims=keepdims)
    np.true_divide(total, count, out=total, casting="unsafe")
    return _delivered(total.astype(np.float16) if is_half else total, out)


def _take(a: Readable, indices: Any, axis: Any = None, out: NDArray[Any] | None = None, mode: str = "raise") -> Any:
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"clipmode must be one of 'clip', 'raise', or 'wrap' (got {mode!r})")
    (number,) = [0] if axis is None else reduced_axes(operator.index(axis), a.ndim)
    length = a.size if axis is None else a.shape[number]
    given = np.asarray(indices)
    picks = given.astype(np.intp, casting="same_kind" if given.size else "unsafe", copy=False)
    if length and mode != "raise":
        picks = np.asarray(picks % length if mode == "wrap" else picks.clip(0, length - 1))
    for extreme in (picks.min(), picks.max()) if picks.size else ():
        if not -length <= extreme < length:
            raise IndexError(f"index {extreme} is out of bounds for axis {number} with size {length}")
    if axis is None and a.ndim > 1:
        return _delivered(np.asarray(a.take(np.unravel_index(picks % max(length, 1), a.shape))), out)
    return _delivered(np.asarray(a.take((*[slice(None)] * number, picks))), out)


def _delivered(result: NDArray[Any], out: NDArray[Any] | None) -> Any:
    if out is None:
        return result if result.ndim else result[()]
    if out.shape != result.shape:
        raise ValueError(f"out has the shape {out.shape}, and the result {result.shape}")
    out[...] = result
    return out


_BOUNDED: dict[Callable[..., Any], Callable[..., Any]] = {
    np.sum: functools.partial(_reduce, np.add),
    np.prod: functools.partial(_reduce, np.multiply),
    **dict.fromkeys([np.min, np.amin], functools.partial(_without_dtype, np.minimum)),
    **dict.fromkeys([np.max, np.amax], functools.partial(_without_dtype, np.maximum)),
    np.any: functools.partial(_without_dtype, np.logical_or),
    np.all: functools.partial(_without_dtype, np.logical_and),
    np.mean: _mean,
    np.take: _take,
}
