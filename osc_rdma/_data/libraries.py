"""PyTorch and CuPy, whose arrays may be indices, values and results. This module needs no MPI.

A `Library` stands for one of them on one device. Its methods put their work on the library's current stream.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from osc_rdma._data.array.selection_transfers import OnDevice

Shape = tuple[int, ...]


class Library:
    name: str
    is_on_gpu: bool
    _module: Any
    _scope: Any = contextlib.nullcontext()  # in which the library works on this device

    def native(self, dtype: np.dtype[Any]) -> Any:
        """The library's own dtype. Raises `TypeError` if it has none."""
        raise NotImplementedError

    def dtype_of(self, array: Any) -> np.dtype[Any]:
        """That of `to_numpy(array)`."""
        raise NotImplementedError

    def to_numpy(self, array: Any) -> NDArray[Any]:
        """From a GPU it is a copy, and from host memory usually a view. So is `from_numpy`."""
        raise NotImplementedError

    def from_numpy(self, array: NDArray[Any]) -> Any:
        raise NotImplementedError

    def from_interface(self, memory: Any) -> Any:
        """A view of what has a `__cuda_array_interface__`, which holds that."""
        raise NotImplementedError

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Any:
        raise NotImplementedError

    def address_of(self, array: Any) -> int:
        raise NotImplementedError

    def is_packed(self, array: Any) -> bool:
        """Whether its memory has its values, in C order."""
        raise NotImplementedError

    def plain(self, array: Any) -> Any:
        """The same values, outside of any graph of gradients."""
        return array

    def broadcast_to(self, array: Any, shape: Shape) -> Any:
        return self._module.broadcast_to(array, shape)

    def assign(self, array: Any, values: Any) -> Any:
        """`values` may also be a number."""
        with self._scope:
            array[...] = values
        return array

    def packed(self, array: Any, shape: Shape, dtype: np.dtype[Any]) -> Any:
        """The array, or else a copy that has been broadcast and converted."""
        if array.shape == shape and array.dtype == self.native(dtype) and self.is_packed(array):
            return array
        return self.assign(self.empty(shape, dtype), array)

    def copy(self, array: Any) -> Any:
        return self.assign(self.empty(array.shape, self.dtype_of(array)), array)

    def negated(self, array: Any) -> Any:
        with self._scope:
            return -array

    def has(self, dtype: np.dtype[Any]) -> bool:
        with contextlib.suppress(TypeError):
            return self.native(dtype) is not None
        return False

    def view(self, memory: Any, shape: Shape, dtype: np.dtype[Any]) -> Any:
        """Of an array of as many bytes."""
        return memory.view(self.native(dtype)).reshape(shape)

    def operand(self, array: Any, writable: bool) -> NDArray[Any] | OnDevice:
        """A packed array, as transfers take it."""
        if not self.is_on_gpu:
            return self.to_numpy(array)
        from osc_rdma._data.array.device_block import on_device

        return on_device(array, writable)


class _Torch(Library):
    name = "torch"

    def __init__(self, device: Any) -> None:
        self._module, self._device, self.is_on_gpu = sys.modules["torch"], device, device.type == "cuda"

    def native(self, dtype: np.dtype[Any]) -> Any:
        return _torch_dtype(dtype)

    def dtype_of(self, array: Any) -> np.dtype[Any]:
        if array.dtype is self._module.bfloat16 and "ml_dtypes" not in sys.modules:  # so no array has that type
            return np.dtype(np.float32)
        return numpy_dtype(array.dtype)

    def to_numpy(self, array: Any) -> NDArray[Any]:
        dtype, values = self.dtype_of(array), self.plain(array).cpu()
        values = values.to(self.native(dtype))
        return np.asarray((values if dtype.isbuiltin == 1 else values.view(self.native(_bits(dtype)))).numpy()).view(
            dtype
        )

    def from_numpy(self, array: NDArray[Any]) -> Any:
        if not array.flags.writeable or any(stride < 0 or stride % array.itemsize for stride in array.strides):
            array = array.copy()
        tensor = self._module.from_numpy(array if array.dtype.isbuiltin == 1 else array.view(_bits(array.dtype)))
        return tensor.view(self.native(array.dtype)).to(self._device)

    def from_interface(self, memory: Any) -> Any:
        return self._module.as_tensor(memory, device=self._device)

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Any:
        return self._module.empty(shape, dtype=_torch_dtype(dtype), device=self._device)

    def address_of(self, array: Any) -> int:
        return int(array.data_ptr())

    def is_packed(self, array: Any) -> bool:
        return bool(array.is_contiguous() and not (array.is_conj() or array.is_neg()))

    def plain(self, array: Any) -> Any:
        return (array.detach() if array.requires_grad else array).resolve_conj().resolve_neg()


class _Cupy(Library):
    name, is_on_gpu = "cupy", True

    def __init__(self, ordinal: int) -> None:
        self._module, self._ordinal = sys.modules["cupy"], ordinal

    @property
    def _scope(self) -> Any:
        return self._module.cuda.Device(self._ordinal)

    def native(self, dtype: np.dtype[Any]) -> Any:
        if not (dtype.isnative and (dtype.char in "?bhilqBHILQefdFD" or dtype.name == "bfloat16")):
            raise TypeError(f"CuPy has no arrays of {dtype}")
        return dtype

    def dtype_of(self, array: Any) -> np.dtype[Any]:
        dtype: np.dtype[Any] = array.dtype
        return dtype

    def to_numpy(self, array: Any) -> NDArray[Any]:
        with self._scope:
            return np.asarray(array.get())

    def from_numpy(self, array: NDArray[Any]) -> Any:
        self.native(array.dtype)
        return self.from_interface(array)

    def from_interface(self, memory: Any) -> Any:
        with self._scope:
            return self._module.asarray(memory)

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Any:
        with self._scope:
            return self._module.empty(shape, self.native(dtype))

    def address_of(self, array: Any) -> int:
        return int(array.data.ptr)

    def is_packed(self, array: Any) -> bool:
        return bool(array.flags.c_contiguous)


_torch_on, _cupy_on = functools.cache(_Torch), functools.cache(_Cupy)


def library_of(thing: Any) -> Library | None:
    """None for anything but an array of PyTorch or CuPy."""
    if issubclass(type(thing), getattr(sys.modules.get("torch"), "Tensor", ())):
        return _torch_on(thing.device)
    if issubclass(type(thing), getattr(sys.modules.get("cupy"), "ndarray", ())):
        return _cupy_on(thing.device.id)
    return None


def current_library(name: str) -> Library:
    """That with this `name`, on this thread's current GPU."""
    module = importlib.import_module(name)
    if name == "torch":
        return _torch_on(module.device("cuda", module.cuda.current_device()))
    return _cupy_on(module.cuda.Device().id)


def library_like(like: Any) -> Library | None:
    """For the argument `like`. None stands for NumPy."""
    library = library_of(like)
    if library is None and not (like is None or isinstance(like, np.ndarray)):
        raise TypeError(f"like must be an array of NumPy, PyTorch or CuPy, not {type(like).__name__}")
    if library and not library.is_on_gpu and like.device.type != "cpu":
        raise TypeError(f"like must be in host memory or on a CUDA device, not on {like.device}")
    return library


def on_host(thing: Any) -> Any:
    """Another library's array becomes NumPy's, also within a tuple."""
    if type(thing) is tuple:
        return tuple(map(on_host, thing))
    library = library_of(thing)
    return library.to_numpy(thing) if library else thing


def as_dtype(dtype: Any) -> Any:
    """For the argument `dtype`, which may be PyTorch's."""
    return numpy_dtype(dtype) if isinstance(dtype, getattr(sys.modules.get("torch"), "dtype", ())) else dtype


@functools.cache
def numpy_dtype(torch_dtype: Any) -> np.dtype[Any]:
    name = str(torch_dtype).removeprefix("torch.")
    try:
        return np.dtype(getattr(np, name, None) or getattr(importlib.import_module("ml_dtypes"), name, name))
    except ImportError:
        raise TypeError(f"NumPy has no {name} without the package ml_dtypes") from None


@functools.cache
def _torch_dtype(dtype: np.dtype[Any]) -> Any:
    torch = sys.modules["torch"]
    if not (dtype.isnative and isinstance(found := getattr(torch, dtype.name, None), torch.dtype)):
        raise TypeError(f"PyTorch has no tensors of {dtype}")
    return found


def _bits(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(f"i{dtype.itemsize}")
