"""Device arrays made with the driver's own calls, so that the same tests run on a GPU and on the stand-in driver."""

import ctypes

import numpy as np
import pytest
from cuda.bindings import driver


def call(name, *arguments):
    status, *results = getattr(driver, name)(*arguments)
    assert not status, f"{name}: {status.name}"
    return results[0] if results else None


def use_device(ordinal):
    call("cuInit", 0)
    device = call("cuDeviceGet", ordinal % call("cuDeviceGetCount"))
    call("cuCtxPushCurrent", call("cuDevicePrimaryCtxRetain", device))


def stand_in(name):
    """A variable of the stand-in driver. Skips the test on a real one."""
    try:
        return ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), f"stand_in_{name}")
    except ValueError:
        pytest.skip("only the stand-in driver can show this")


class DeviceArray:
    """A flat array with `__cuda_array_interface__`."""

    def __init__(self, values, address=None, managed=False):
        self.dtype, self.size, self.nbytes, self.stream = values.dtype, values.size, values.nbytes, None
        allocate = ("cuMemAllocManaged", self.nbytes, 1) if managed else ("cuMemAlloc", self.nbytes)
        self.address = address or int(call(*allocate))
        self._copy(self.address, values.ctypes.data, 0)

    def _copy(self, to, source, stream):
        call("cuMemcpyAsync", to, source, self.nbytes, stream)
        if not stream:
            call("cuStreamSynchronize", 0)

    def part(self, start, stop):
        """A slice, as a memory pool hands them out."""
        return type(self)(self.get()[start:stop], self.address + start * self.dtype.itemsize)

    def get(self):
        values = np.empty(self.size, self.dtype)
        self._copy(values.ctypes.data, self.address, 0)
        return values

    def produce(self, values):
        """Begin to write `values` on a stream of the array's own, and leave that unfinished."""
        self.stream, self._pending = int(call("cuStreamCreate", 1)), DeviceArray(values)
        self._copy(self.address, self._pending.address, self.stream)
        return self

    def free(self):
        call("cuMemFree", self.address)

    @property
    def __cuda_array_interface__(self):
        described = {"shape": (self.size,), "typestr": self.dtype.str, "data": (self.address, False)}
        return described | {"version": 3, "stream": self.stream}


class DLPackArray(DeviceArray):
    """The same with DLPack alone. NumPy makes the capsule, and is told afterwards that its memory is a device's."""

    def __getattribute__(self, name):
        if name == "__cuda_array_interface__":
            raise AttributeError(name)
        return super().__getattribute__(name)

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream=None):
        if self.stream and stream != -1:
            event = call("cuEventCreate", 0)
            call("cuEventRecord", event, self.stream)
            call("cuStreamWaitEvent", stream or 1, event, 0)
        capsule = np.frombuffer((ctypes.c_char * self.nbytes).from_address(self.address), self.dtype).__dlpack__()
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_int.from_address(tensor + 8).value = 2
        return capsule
