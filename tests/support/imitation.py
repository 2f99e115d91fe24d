"""An imitation of CuPy on the stand-in driver, with what the package and the examples use of it.

Its operations run late, on the current stream, which must be that of the array's own device. New memory is not zeroed,
and the driver's goes as soon as no array and no unfinished operation of this module refers to it.
"""

import atexit
import ctypes
import itertools
import sys
import types

import numpy as np

from support import gpu

_driver = ctypes.CDLL("libcuda.so.1")
_driver.stand_in_bytes.restype = ctypes.c_void_p
_numbers, _waiting, _finished = itertools.count(1), {}, []


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def _run(number):
    _finished.append(work := _waiting.pop(number))  # a host function may not free memory
    work()


def _enqueue(array, work):
    assert array.device.id == int(gpu.call("cuCtxGetDevice")), "the array's device is not the current one"
    del _finished[:]
    _waiting[number := next(_numbers)] = work
    assert not _driver.cuLaunchHostFunc(ctypes.c_void_p(gpu.current_stream().ptr), _run, ctypes.c_void_p(number))


class Device:
    def __init__(self, ordinal=None):
        self.id = int(gpu.call("cuCtxGetDevice")) if ordinal is None else ordinal

    def __enter__(self):
        gpu.use_device(self.id)

    def __exit__(self, *details):
        gpu.call("cuCtxPopCurrent")


class ndarray:
    def __init__(self, values, memory, shift):
        """`values` lie in the stand-in's own view of the `memory`, `shift` bytes before the device's addresses."""
        self._values, self._memory, self._shift, self.device = values, memory, shift, Device(memory.device)
        self.shape, self.dtype, self.ndim, self.size = values.shape, values.dtype, values.ndim, values.size
        self.nbytes = values.nbytes
        self.flags, self.data = values.flags, types.SimpleNamespace(ptr=values.ctypes.data + shift)

    def _with(self, values):
        assert not values.flags.owndata
        return ndarray(values, self._memory, self._shift)

    def __len__(self):
        return len(self._values)

    def __getitem__(self, index):
        entries = index if isinstance(index, tuple) else (index,)
        return self._with(self._values[entries if ... in entries else (*entries, ...)])

    def __setitem__(self, index, values):
        assert isinstance(values, (ndarray, int, float, complex)), "CuPy copies no array of the host's by itself"
        view = self[index]
        np.broadcast_to(values._values if isinstance(values, ndarray) else 0, view.shape)
        _enqueue(self, lambda: np.copyto(view._values, getattr(values, "_values", values), "unsafe"))

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __reduce__(self):
        return asarray, (self.get(),)

    def view(self, dtype):
        return self._with(self._values.view(dtype))

    def reshape(self, shape):
        assert self.flags.c_contiguous
        return self._with(self._values.reshape(shape))

    @property
    def T(self):
        return self._with(self._values.T)

    def get(self):
        _enqueue(self, lambda: None)
        gpu.current_stream().synchronize()
        return self._values.copy()

    def tolist(self):
        return self.get().tolist()

    def _compute(self, ufunc, *others):
        def operands():
            return [getattr(each, "_values", each) for each in (self, *others)]

        with np.errstate(all="ignore"):
            sample = np.asarray(ufunc(*operands()))
        result = empty(sample.shape, sample.dtype)
        _enqueue(self, lambda: ufunc(*operands(), out=result._values))
        return result

    def __neg__(self):
        return self._compute(np.negative)

    def __add__(self, other):
        return self._compute(np.add, other)

    def __sub__(self, other):
        return self._compute(np.subtract, other)

    def __rmul__(self, other):
        return self._compute(np.multiply, other)

    def __dlpack_device__(self):
        return 2, self.device.id

    def __dlpack__(self, stream=None, max_version=None):
        """NumPy makes it, and is told afterwards that its memory is a device's."""
        assert stream == -1, "any other value would make the library order its streams"
        is_bfloat16 = self.dtype.name == "bfloat16"
        described = {"shape": self.shape, "strides": self._values.strides, "data": (self.data.ptr, False)}
        described |= {"typestr": "<i2" if is_bfloat16 else self.dtype.str, "version": 3}
        capsule = np.asarray(types.SimpleNamespace(__array_interface__=described, array=self)).__dlpack__()
        tensor = gpu._pointer_in(capsule, b"dltensor")
        (ctypes.c_int * 2).from_address(tensor + 8)[:] = 2, self.device.id
        if is_bfloat16:
            ctypes.c_uint8.from_address(tensor + 20).value = 4
        return capsule


def _over(memory, size):
    here = _driver.stand_in_bytes(ctypes.c_int64(memory.address))
    return ndarray(np.frombuffer((ctypes.c_char * size).from_address(here), np.uint8), memory, memory.address - here)


def empty(shape, dtype=float):
    size = np.empty(shape, "V0").size * np.dtype(dtype).itemsize
    raw = _over(gpu.Memory(max(size, 1), allocator), size)
    raw._values[:] = 0x55
    return raw.view(dtype).reshape(shape)


def asarray(given):
    if described := getattr(given, "__cuda_array_interface__", None):
        assert described["typestr"] == "|u1" and not described["data"][1]
        memory = types.SimpleNamespace(address=described["data"][0], device=int(gpu.call("cuCtxGetDevice")), of=given)
        return _over(memory, *described["shape"])
    values = np.array(given)
    result = empty(values.shape, values.dtype)
    _enqueue(result, lambda: np.copyto(result._values, values))
    return result


def broadcast_to(array, shape):
    values = np.broadcast_to(array._values, shape)
    return array._with(np.lib.stride_tricks.as_strided(array._values, shape, values.strides))


def install():
    sys.modules["cupy"] = sys.modules[__name__]
    atexit.register(gpu.current_stream().synchronize)  # no host function can run once the interpreter has gone


allocator = "default"
cuda = types.SimpleNamespace(Device=Device, get_current_stream=gpu.current_stream)
