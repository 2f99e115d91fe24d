"""Reductions to plain NumPy arrays, for types whose own pickles would hold a copy. This module needs no MPI."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from osc_rdma._data.share import subclasses

_PROTOCOL = 2  # of a type's own reduction, which so holds under any later one
_COMPRESSED = [f"{layout}_{kind}" for layout in ("csr", "csc", "bsr") for kind in ("array", "matrix")]
_BITS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64", 16: "complex128"}  # types that NumPy has too, by size

# What reduces the arrays on GPUs, in place of their own pickling.
gpu_reducer: contextvars.ContextVar[Any] = contextvars.ContextVar("gpu_reducer", default=None)


class Apart:
    """Part of a reduction, whose arrays must not stay views of others. It loads as its `value`."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return first, (self.value,)


def first(*values: Any) -> Any:
    return values[0]


def known_types() -> list[type]:
    """Those that `reduce` always takes, of the libraries that the program has imported."""
    names = {"numpy.ma": ["MaskedArray"], "torch": ["Tensor"], "cupy": ["ndarray"], "scipy.sparse": _COMPRESSED}
    return [
        getattr(sys.modules[module], name) for module in names.keys() & sys.modules.keys() for name in names[module]
    ]


def reduce(obj: Any, protocol: int = _PROTOCOL) -> Any:
    """For anything but a plain array. NotImplemented leaves it to its own pickling."""
    kind = type(obj)
    if issubclass(kind, np.ndarray):
        masked = getattr(sys.modules.get("numpy.ma"), "MaskedArray", None)
        if kind is masked or (masked and obj.ndim and subclasses.pickles_as(kind, masked)):
            return _reduce_masked(obj)
        return subclasses.reduce(obj, protocol)
    if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
        return _reduce_tensor(obj) if kind is sys.modules["torch"].Tensor else _reduce_tensor_subclass(obj, protocol)
    if kind is getattr(sys.modules.get("cupy"), "ndarray", None):
        return gpu_reducer.get()(obj) if gpu_reducer.get() and obj.size else obj.__reduce_ex__(protocol)
    if kind.__name__ in _COMPRESSED and kind is getattr(sys.modules.get("scipy.sparse"), kind.__name__, None):
        return _reduce_compressed(obj)
    if issubclass(kind, getattr(sys.modules.get("pandas.core.generic"), "NDFrame", ())):
        # Frames view each other's columns, and copy them before a write. Their pickles forget that they must.
        reduction = obj.__reduce_ex__(protocol)
        return *reduction[:2], *(each and Apart(each) for each in reduction[2:3]), *reduction[3:]
    return NotImplemented


def _reduce_masked(array: Any) -> Any:
    """Arrays may have one mask or fill value between them, but each arrives with its own."""
    mask = np.ma.getmask(array)
    own = False if mask is np.ma.nomask else Apart(mask.view())
    return _masked, (type(array), array.data, own, copy.copy(array._fill_value), array.hardmask)


def _masked(kind: type[Any], data: NDArray[Any], mask: Any, fill_value: Any, is_hard: bool) -> Any:
    array: Any = np.ma.MaskedArray(data, np.ma.nomask if mask is False else mask, hard_mask=is_hard, shrink=False)
    array = array if type(array) is kind else array.view(kind)
    array._fill_value = fill_value  # the constructor would cast it, and a default one may not fit the dtype
    return array


def _reduce_tensor(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    is_plain = not (tensor.is_quantized or tensor.is_nested) and tensor.layout == torch.strided
    if is_plain and tensor.is_cuda and tensor.numel() and (reduce_on_gpu := gpu_reducer.get()):
        return reduce_on_gpu(tensor)
    if not is_plain or tensor.device.type != "cpu":
        return tensor.__reduce_ex__(_PROTOCOL)
    data = tensor.detach().resolve_conj().resolve_neg().view(getattr(torch, _BITS[tensor.element_size()])).numpy()
    # Modules resize a placeholder at its first use, and a shared tensor can't grow.
    values = data if data.size > 1 else data.reshape(-1).tobytes()
    return _tensor, (values, tensor.dtype, data.shape, tensor.requires_grad, vars(tensor))


def _tensor(values: Any, dtype: Any, shape: tuple[int, ...], requires_grad: bool, state: dict[str, Any]) -> Any:
    torch = sys.modules["torch"]  # loading the dtype has imported it
    if isinstance(values, bytes):
        tensor = torch.tensor([*values], dtype=torch.uint8).view(dtype) if values else torch.empty(0, dtype=dtype)
        tensor = tensor.reshape(shape)
    elif values.flags.writeable:
        tensor = torch.from_numpy(values).view(dtype)
    else:
        raise MemoryError(
            "tensors have no read-only form, and a limit on private memory (ulimit -d, or strict overcommit) "
            "refuses a copy-on-write mapping of this size"
        )
    tensor = tensor.detach()
    vars(tensor).update(state)
    return tensor.requires_grad_(requires_grad)


def _reduce_tensor_subclass(tensor: Any, protocol: int) -> Any:
    """PyTorch reduces one to a call that makes a plain tensor from its whole storage, its class, and its state."""
    reduction = tensor.__reduce_ex__(protocol)
    if getattr(reduction[0], "__name__", "") != "_rebuild_from_type_v2":
        return reduction
    rebuild, (make, kind, _, state), *rest = reduction
    if make.__name__ not in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
        return reduction
    make, arguments = _reduce_tensor(tensor.as_subclass(sys.modules["torch"].Tensor))
    return rebuild, (make, kind, arguments, state), *rest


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
