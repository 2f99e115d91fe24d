"""Reductions to plain NumPy arrays, for types whose own pickles would cost each rank a copy."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

_PROTOCOL = 2  # of a type's own reduction, which so holds under any later one
_COMPRESSED = [f"{layout}_{kind}" for layout in ("csr", "csc", "bsr") for kind in ("array", "matrix")]


def reducers() -> dict[type, Callable[[Any], Any]]:
    """For the libraries that the program has imported."""
    found: dict[type, Callable[[Any], Any]] = {}
    if masked := sys.modules.get("numpy.ma"):
        found[masked.MaskedArray] = _reduce_masked
    if torch := sys.modules.get("torch"):
        found[torch.Tensor] = _reduce_tensor
    if sparse := sys.modules.get("scipy.sparse"):
        found |= {getattr(sparse, name): _reduce_compressed for name in _COMPRESSED}
    return found


def _reduce_masked(array: Any) -> Any:
    """Arrays may have one mask or fill value between them, but each arrives with its own."""
    mask = np.ma.getmask(array)
    return _masked, (
        array.data,
        False if mask is np.ma.nomask else mask.view(),
        copy.copy(array._fill_value),
        array.hardmask,
    )


def _masked(data: NDArray[Any], mask: Any, fill_value: Any, is_hard: bool) -> NDArray[Any]:
    array: Any = np.ma.MaskedArray(data, np.ma.nomask if mask is False else mask, hard_mask=is_hard, shrink=False)
    array._fill_value = fill_value  # the constructor would cast it, and a default one may not fit the dtype
    return array  # type: ignore[no-any-return]


def _reduce_tensor(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    is_special = tensor.is_quantized or tensor.is_nested or tensor.layout != torch.strided
    is_placeholder = tensor.numel() <= 1  # which modules resize at their first use; a shared one can't grow
    if tensor.device.type != "cpu" or is_special or is_placeholder:
        return tensor.__reduce_ex__(_PROTOCOL)
    data = tensor.detach().resolve_conj().resolve_neg().unsqueeze(-1)
    data = data.as_strided(data.shape, (*data.stride()[:-1], 1)).view(torch.uint8).numpy()
    return _tensor, (data, tensor.dtype, tuple(tensor.shape), tensor.requires_grad, vars(tensor))


def _tensor(data: NDArray[Any], dtype: Any, shape: tuple[int, ...], requires_grad: bool, state: dict[str, Any]) -> Any:
    if not data.flags.writeable:
        raise MemoryError(
            "tensors have no read-only form, and a limit on private memory (ulimit -d, or strict overcommit) "
            "refuses a copy-on-write mapping of this size"
        )
    tensor = sys.modules["torch"].frombuffer(np.ascontiguousarray(data), dtype=dtype).reshape(shape).detach()
    vars(tensor).update(state)
    return tensor.requires_grad_(requires_grad)


def _reduce_compressed(matrix: Any) -> Any:
    """SciPy sorts the indices and sums duplicates in place when it first needs that, which would write every page."""
    with contextlib.suppress(ValueError):  # SciPy doesn't compute with this dtype
        if not matrix.has_canonical_format:
            canonical = matrix.copy()
            canonical.sum_duplicates()
            canonical.__dict__ = vars(matrix) | vars(canonical)
            if canonical.nnz == matrix.nnz or matrix.dtype.kind in "fc" or matrix.dtype.itemsize == 8:  # no sum wraps
                matrix = canonical
    return matrix.__reduce_ex__(_PROTOCOL)
