"""Device arrays made with the driver's own calls, so that the same tests run on a GPU and on the stand-in driver.

Each class offers its memory and its stream as one library does, with the refusals that that library has.
"""

import contextlib
import ctypes
import functools
import os
import threading
import types

import numpy as np
import pytest
from cuda.bindings import driver

import osc_rdma
from support.windows import WORLD, describe

# How ranks reach each other's exportable memory: "mapped", "mapped without atomics" or "without agent", or "served".
ROUTE = os.environ.get("EXPECTED_ROUTE", "mapped")
ALLOCATORS = ("default", "expandable", "async", "managed")
_PIECE = 2 << 20
_api = ctypes.pythonapi
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", _api))
_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", _api)
)
_current = threading.local()


def call(name, *arguments):
    status, *results = getattr(driver, name)(*arguments)
    assert not status, f"{name}: {status.name}"
    return results[0] if results else None


def use_device(ordinal):
    call("cuInit", 0)
    device = call("cuDeviceGet", ordinal % call("cuDeviceGetCount"))
    call("cuCtxPushCurrent", call("cuDevicePrimaryCtxRetain", device))


def stand_in(name, *arguments):
    """Call a function that only the stand-in driver has. Skips the test on a real one."""
    try:
        function = getattr(ctypes.CDLL("libcuda.so.1"), f"stand_in_{name}")
    except AttributeError:
        pytest.skip("only the stand-in driver can show this")
    return function(*arguments)


class Stream:
    """As CuPy's: it is current within `with`, and is destroyed with its last reference."""

    def __init__(self, ptr=None):
        self.ptr = int(call("cuStreamCreateWithPriority", 1, 0)) if ptr is None else ptr

    def __del__(self):
        if self.ptr:
            driver.cuStreamDestroy(self.ptr)

    def __enter__(self):
        _current.stream = self
        return self

    def __exit__(self, *details):
        del _current.stream

    def synchronize(self):
        call("cuStreamSynchronize", self.ptr)

    def sleep(self, seconds=0.03):
        """Like a slow kernel."""
        usleep = ctypes.cast(ctypes.CDLL(None).usleep, ctypes.c_void_p).value
        launch = ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc
        assert not launch(ctypes.c_void_p(self.ptr), ctypes.c_void_p(usleep), ctypes.c_void_p(int(seconds * 1e6)))

    @contextlib.contextmanager
    def held(self):
        """Nothing that is put on the stream runs within this. A host that waits for it hangs."""
        word = ctypes.c_int64.from_address(Memory(8, "pinned").address)
        word.value = 0
        call("cuStreamWaitValue64", self.ptr, ctypes.addressof(word), 1, 0)
        try:
            yield
        finally:
            word.value = 1


def current_stream(device=None):
    return getattr(_current, "stream", None) or Stream(0)


class Memory:
    def __init__(self, size, allocator):
        self.frees, self.device = allocator in ("default", "async", "managed"), int(call("cuCtxGetDevice"))
        if allocator == "expandable":
            self.address = _map_pieces(-(-size // _PIECE))
        else:
            name, *more = {
                "default": ("cuMemAlloc",),
                "async": ("cuMemAllocAsync", 0),
                "managed": ("cuMemAllocManaged", 1),
                "pinned": ("cuMemHostAlloc", 3),
            }[allocator]
            self.address = int(call(name, size, *more))

    def __del__(self):
        if self.frees:
            driver.cuMemFree(self.address)


def _map_pieces(count):
    """As PyTorch's expandable segments: a row of allocations, each of its own."""
    wanted, access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
    wanted.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    wanted.requestedHandleTypes = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    for location in (wanted.location, access.location):
        location.type, location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, int(call("cuCtxGetDevice"))
    base = int(call("cuMemAddressReserve", count * _PIECE, 0, 0, 0))
    for index in range(count):
        call("cuMemMap", base + index * _PIECE, _PIECE, 0, handle := call("cuMemCreate", _PIECE, wanted, 0), 0)
        call("cuMemRelease", handle)
    call("cuMemSetAccess", base, count * _PIECE, [access], 1)
    return base


class Array:
    """A flat array, which offers nothing yet. Its operations go on the current stream."""

    def __init__(self, values, allocator="default", memory=None, address=None):
        self.dtype, self.size, self.nbytes, self.itemsize = values.dtype, values.size, values.nbytes, values.itemsize
        self.is_bfloat16 = False
        self.memory, self.allocator = memory or Memory(max(self.nbytes, 1), allocator), allocator
        self.address, self.device, self._sources = address or self.memory.address, self.memory.device, []
        if memory is None:
            call("cuMemcpyAsync", self.address, np.ascontiguousarray(values).ctypes.data, self.nbytes, 0)
            call("cuStreamSynchronize", 0)

    def __getitem__(self, part):
        start, stop, _ = part.indices(self.size)
        address = self.address + start * self.dtype.itemsize
        return type(self)(np.empty(stop - start, self.dtype), self.allocator, self.memory, address)

    def get(self):
        values = np.empty(self.size, self.dtype)
        call("cuMemcpyAsync", values.ctypes.data, self.address, self.nbytes, current_stream().ptr)
        current_stream().synchronize()
        return values

    def __array__(self, dtype=None, copy=None):
        return self.get()

    def copy(self):
        return self.get()

    def copy_from(self, other):
        self._sources.append(other)
        call("cuMemcpyAsync", self.address, other.address, self.nbytes, current_stream().ptr)

    def fill_slowly(self, value):
        source = Array(np.full(self.size, value, self.dtype))
        current_stream().sleep()
        self.copy_from(source)

    def _kind(self):
        return {"managed": 13, "pinned": 3}.get(self.allocator, 2)

    def _capsule(self, kind, **options):
        """NumPy makes it, and is told afterwards that its memory is a device's."""
        values = np.frombuffer((ctypes.c_char * self.nbytes).from_address(self.address), self.dtype)
        capsule = values.__dlpack__(**options)
        tensor = _pointer_in(capsule, b"dltensor_versioned") + 32 if options else _pointer_in(capsule, b"dltensor")
        (ctypes.c_int * 2).from_address(tensor + 8)[:] = kind, self.device if kind == 2 else 0
        if self.is_bfloat16:
            ctypes.c_uint8.from_address(tensor + 20).value = 4
        return capsule, tensor


class NumbaArray(Array):
    """`__cuda_array_interface__` alone, which names the array's own stream."""

    stream = None

    @property
    def __cuda_array_interface__(self):
        described = {"shape": (self.size,), "typestr": self.dtype.str, "data": (self.address, False)}
        return described | {"version": 3, "stream": self.stream and self.stream.ptr}


class CupyArray(Array):
    """DLPack, with a current stream that only the module tells."""

    def __dlpack_device__(self):
        return self._kind(), self.device

    def __dlpack__(self, stream=None, max_version=None):
        if stream != -1:
            current_stream().synchronize()
        return self._capsule(self._kind(), max_version=max_version)[0]


cupy = types.SimpleNamespace(ndarray=CupyArray, cuda=types.SimpleNamespace(get_current_stream=current_stream))


class JaxArray(Array):
    """An unversioned capsule, whatever is asked for. It can't be had without a stream to order its work before."""

    __module__ = "jaxlib._jax"

    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, stream=None, max_version=None):
        assert stream == 1
        current_stream().synchronize()
        return self._capsule(2)[0]


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(ctypes.c_void_p))
def _export(tensor, out):
    capsule, address = tensor._capsule(1 if tensor.allocator == "pinned" else 2, max_version=(1, 0))
    assert not ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_SetName", _api))(
        capsule, _USED
    )
    out[0] = address - 32
    return 0


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p))
def _work_stream(kind, device, out):
    out[0] = current_stream().ptr if kind == 2 else 0
    return 0


_USED, _API_NAME = b"used_dltensor_versioned", b"dlpack_exchange_api"
_address_of = functools.partial(ctypes.cast, typ=ctypes.c_void_p)
_TABLE = (ctypes.c_void_p * 7)(1 | 3 << 32, None, None, _address_of(_export), None, None, _address_of(_work_stream))


class Tensor(Array):
    """DLPack's C exchange interface, which calls a pinned tensor a plain one of the host's."""

    __dlpack_c_exchange_api__ = _capsule(ctypes.addressof(_TABLE), _API_NAME, None)
    requires_grad = False

    def is_pinned(self):
        return self.allocator == "pinned"

    def __dlpack_device__(self):
        return 3 if self.allocator == "pinned" else 2, self.device

    def __dlpack__(self, **options):
        assert self.requires_grad, "the exchange interface is quicker"
        raise BufferError("Can't export tensors that require gradient, use tensor.detach()")


def needs_agent():
    if ROUTE == "mapped without agent":
        pytest.skip("no allowed transport reaches the target's agent")


@contextlib.contextmanager
def on_device(flavor, memory):
    """Collective: a window over a device array."""
    win = osc_rdma.Win.Create(memory, comm=WORLD) if flavor == "create" else osc_rdma.Win.Create_dynamic(comm=WORLD)
    if flavor == "dynamic":
        win.Attach(memory)
    yield describe(win, memory, memory.address if flavor == "dynamic" else 0)
    WORLD.Barrier()
    win.Free()
