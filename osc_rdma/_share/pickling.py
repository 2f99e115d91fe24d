"""Pickle an object without its arrays, and load it again around a block of memory that holds them.

NumPy and PyTorch leave many arrays inside the pickle: strided ones, dates, subclasses and all tensors. So this pickler
reduces them itself. It copies none, so that the only copy is the one into the block.
"""

from __future__ import annotations

import io
import pickle
import sys
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from osc_rdma._datatypes.dtypes import canonical

_ALIGNMENT = 64
_REDUCERS = "__reduce__", "__reduce_ex__", "__setstate__"


class Place(NamedTuple):
    """Where one out-of-band buffer lies in the block."""

    offset: int
    size: int
    writable: bool  # only for types that have no read-only form


class Pickled(NamedTuple):
    stream: memoryview
    places: list[Place]
    arrays: list[NDArray[Any]]  # for each place, to be written there in C order
    size: int  # of the block


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        # The callback must not refer to the pickler: a cycle would hold the program's arrays until a collection.
        buffers: list[pickle.PickleBuffer] = []
        super().__init__(file, 5, buffer_callback=buffers.append)
        self.buffers = buffers
        self.stood_for: dict[pickle.PickleBuffer, tuple[NDArray[Any], bool]] = {}

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, np.ndarray) and obj.nbytes and not obj.dtype.hasobject:
            return self._reduce_array(obj)
        torch = sys.modules.get("torch")
        if torch and type(obj) is torch.Tensor and _is_plain_tensor(obj, torch):
            data = obj.detach().resolve_conj().resolve_neg().unsqueeze(-1)
            data = data.as_strided(data.shape, (*data.stride()[:-1], 1)).view(torch.uint8).numpy()
            return _tensor, (self._stand_in(data, True), obj.dtype, tuple(obj.shape), obj.requires_grad, vars(obj))
        return NotImplemented

    def _reduce_array(self, array: NDArray[Any]) -> Any:
        kind = type(array)
        if kind is np.ma.MaskedArray:
            return _masked, (np.ma.getdata(array), np.ma.getmask(array), array.fill_value)  # type: ignore[attr-defined]
        if any(getattr(kind, name) is not getattr(np.ndarray, name) for name in _REDUCERS):
            return NotImplemented
        plain = np.asarray(array)
        is_fortran = plain.flags.f_contiguous and not plain.flags.c_contiguous
        data = self._stand_in(plain.T if is_fortran else plain, False)
        return _array, (data, plain.shape, plain.dtype, "CF"[is_fortran], np.ndarray if kind is np.memmap else kind)

    def _stand_in(self, array: NDArray[Any], writable: bool) -> pickle.PickleBuffer:
        """An out-of-band buffer must be contiguous, so an empty one takes the array's turn."""
        buffer = pickle.PickleBuffer(bytearray())
        self.stood_for[buffer] = array, writable
        return buffer


def dump(obj: object) -> Pickled:
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(obj)
    places, arrays, end = [], [], 0
    for buffer in pickler.buffers:
        array, writable = pickler.stood_for.get(buffer) or (np.frombuffer(buffer.raw(), np.uint8), False)
        places.append(Place(end, array.nbytes, writable))
        arrays.append(array)
        end += array.nbytes + -array.nbytes % _ALIGNMENT
    return Pickled(file.getbuffer(), places, arrays, end)


def load(stream: memoryview, places: list[Place], block: memoryview) -> Any:
    frozen = block.toreadonly()
    buffers = ((block if writable else frozen)[offset : offset + size] for offset, size, writable in places)
    return pickle.loads(stream, buffers=buffers)


def _is_plain_tensor(tensor: Any, torch: Any) -> bool:
    is_special = tensor.is_quantized or tensor.is_nested or tensor.layout != torch.strided
    return bool(tensor.device.type == "cpu" and not is_special and tensor.numel())


def _array(
    data: memoryview, shape: tuple[int, ...], dtype: np.dtype[Any], order: Literal["C", "F"], kind: type[NDArray[Any]]
) -> NDArray[Any]:
    # Given the view itself, NumPy would look through it, and let the program make the array writable.
    return np.ndarray(shape, canonical(dtype), np.frombuffer(data, np.uint8), order=order).view(kind)


def _masked(data: NDArray[Any], mask: NDArray[Any], fill_value: Any) -> NDArray[Any]:
    return np.ma.MaskedArray(data, mask, fill_value=fill_value, shrink=False)


def _tensor(data: memoryview, dtype: Any, shape: tuple[int, ...], requires_grad: bool, state: dict[str, Any]) -> Any:
    tensor = sys.modules["torch"].frombuffer(data, dtype=dtype).reshape(shape).detach()
    vars(tensor).update(state)
    return tensor.requires_grad_(requires_grad)
