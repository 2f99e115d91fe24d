"""Arrays of other libraries, by DLPack or `__cuda_array_interface__`: where each lies, and its current stream.

Where a library doesn't tell its stream, it is asked to order its work before the legacy stream's, which then stands in.
"""

import functools
import sys

cimport cython
from cpython.exc cimport PyErr_Clear
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from cpython.ref cimport PyObject
from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t

from osc_rdma._memory.device.streams cimport LEGACY_STREAM, current_gpu, gpu_of_context, primary_gpu
from osc_rdma._memory.device.timeline cimport context_of, load_driver, locate

from mpi4py import MPI

from osc_rdma._memory.device import driver
from osc_rdma._system.wait import until

cdef enum:  # DLPack's kinds of device
    HOST = 1
    CUDA = 2
    CUDA_HOST = 3
    ROCM_HOST = 11
    CUDA_MANAGED = 13

cdef enum:
    COMPLEX = 5    # DLPack's code
    READ_ONLY = 1  # and its flag
    HOST_MEMORY = 1        # the driver's type,
    NOT_INITIALIZED = 3    # and its answers for memory that can't be a device's
    INVALID_CONTEXT = 201


cdef struct DLTensor:
    i64 data
    int kind, ordinal, ndim
    uint8_t code, bits
    uint16_t lanes
    const i64 *shape
    const i64 *strides
    i64 byte_offset


cdef struct DLManagedTensorVersioned:
    uint32_t major, minor
    void *manager
    void (*deleter)(DLManagedTensorVersioned *tensor) noexcept
    uint64_t flags
    DLTensor tensor


cdef struct DLPackExchangeAPI:
    uint32_t major, minor
    void *previous
    void *allocator
    int (*export)(PyObject *array, DLManagedTensorVersioned **tensor) noexcept
    void *to_object
    void *borrow
    int (*current_work_stream)(int kind, int ordinal, i64 *stream) except -1


cdef dict modules = sys.modules
cdef Progress no_progress = Progress()


cdef class ForeignBuffer:
    """Holds an array's memory in place."""

    def __dealloc__(self):
        cdef DLManagedTensorVersioned *tensor = <DLManagedTensorVersioned *>self.tensor
        if tensor and tensor.deleter:
            tensor.deleter(tensor)

    cdef ForeignBuffer renewed(self):
        """One with the stream that is current now."""
        return describe(self.array, False)

    cdef tuple stream_key(self):
        """Buffers with equal keys have the same current stream: all of a library's, unless each names its own."""
        is_shared = self.stream_owner is not None or type(self.held) is ForeignBuffer
        return self.gpu, type(self.array) if is_shared else self

    cdef int wait_for_kernels(self, Progress progress=None) except -1:
        progress = no_progress if progress is None else progress
        if self.gpu is not None:
            self.gpu.stream(self.stream).synchronize(progress)
        elif self.stream_owner is not None:
            until(self.stream_owner.query, progress)
        return 0


@cython.final
cdef class DeviceBuffer(ForeignBuffer):
    """One on a device. It has no buffer protocol, so that the processor never follows its address."""


cdef bint is_array_like(thing) except -1:
    return hasattr(thing, "__dlpack__") or hasattr(thing, "__cuda_array_interface__")


def may_be_on_device(array):
    if hasattr(array, "__dlpack_device__"):
        return int(array.__dlpack_device__()[0]) not in (HOST, CUDA_HOST, ROCM_HOST)
    return hasattr(array, "__cuda_array_interface__")


cdef ForeignBuffer acquire(array, bint writable):
    """If the array is in host memory, the processor may use it when this returns."""
    cdef ForeignBuffer buffer = describe(array, writable)
    if buffer.nbytes and type(buffer) is not DeviceBuffer:
        buffer.wait_for_kernels()
    return buffer


cdef ForeignBuffer describe(array, bint writable):
    cdef const DLPackExchangeAPI *api = NULL
    cdef ForeignBuffer buffer = None
    capsule = getattr(type(array), "__dlpack_c_exchange_api__", None)
    if PyCapsule_IsValid(capsule, b"dlpack_exchange_api"):
        api = <const DLPackExchangeAPI *>PyCapsule_GetPointer(capsule, b"dlpack_exchange_api")
        api = api if api.major == 1 else NULL
    if api and not (writable and getattr(array, "requires_grad", False)):
        buffer = by_exchange_api(array, writable, api)
    if buffer is None:
        has_dlpack = hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__")
        buffer = by_dlpack(array, writable) if has_dlpack else by_interface(array, writable)
    buffer.array = array
    return buffer


cdef ForeignBuffer by_exchange_api(array, bint writable, const DLPackExchangeAPI *api):
    """None for an array that `__dlpack__` will refuse, and give the reason."""
    cdef DLManagedTensorVersioned *managed = NULL
    if api.export(<PyObject *>array, &managed):
        PyErr_Clear()
        return None
    cdef ForeignBuffer holder = ForeignBuffer.__new__(ForeignBuffer), buffer
    holder.tensor = managed
    if managed.tensor.code == COMPLEX and hasattr(array, "is_conj") and array.is_conj():
        return None
    cdef int kind = managed.tensor.kind
    if kind == HOST and hasattr(array, "is_pinned") and array.is_pinned():  # which PyTorch's export doesn't tell
        kind = CUDA_HOST
    buffer = of_tensor(&managed.tensor, kind, writable and managed.flags & READ_ONLY, holder)
    if buffer.gpu is not None:
        api.current_work_stream(CUDA, buffer.gpu.device, &buffer.stream)
    elif kind == CUDA_HOST:
        buffer.stream_owner = stream_of_library(array, None)
    return buffer


cdef object stream_of_library(array, ordinal):
    """The current stream, for the libraries that tell it in no standard way; or None."""
    if (cupy := modules.get("cupy")) is not None and isinstance(array, cupy.ndarray):
        return cupy.cuda.get_current_stream(ordinal)
    if (torch := modules.get("torch")) is not None and isinstance(array, torch.Tensor):
        return torch.cuda.current_stream(ordinal)
    return None


cdef ForeignBuffer by_dlpack(array, bint writable):
    cdef const DLManagedTensorVersioned *managed
    cdef ForeignBuffer buffer
    cdef int kind, ordinal
    kind, ordinal = array.__dlpack_device__()
    if not writable and getattr(array, "requires_grad", False):
        array = array.detach()
    stream = stream_of_library(array, ordinal) if kind == CUDA else None
    options = {"stream": <int>LEGACY_STREAM if stream is None else -1} if kind in (CUDA, CUDA_MANAGED) else {}
    try:
        capsule = array.__dlpack__(max_version=(1, 0), **options)
    except TypeError:
        capsule = array.__dlpack__(**options)
    if PyCapsule_IsValid(capsule, b"dltensor_versioned"):
        managed = <const DLManagedTensorVersioned *>PyCapsule_GetPointer(capsule, b"dltensor_versioned")
        if managed.major != 1:
            raise BufferError(f"dlpack: unsupported version {managed.major}")
        buffer = of_tensor(&managed.tensor, kind, writable and managed.flags & READ_ONLY, capsule)
    elif PyCapsule_IsValid(capsule, b"dltensor"):  # which has no flags. JAX gives such, and never lets an array change
        is_refused = writable and type(array).__module__.partition(".")[0] in ("jax", "jaxlib")
        buffer = of_tensor(<const DLTensor *>PyCapsule_GetPointer(capsule, b"dltensor"), kind, is_refused, capsule)
    else:
        raise BufferError("dlpack: invalid capsule object")
    if stream is None and buffer.gpu is not None:
        stream = stream_of_library(array, buffer.gpu.device)
    elif kind == CUDA_HOST:
        stream = stream_of_library(array, None)
    buffer.stream, buffer.stream_owner = LEGACY_STREAM if stream is None else handle_of(stream), stream
    return buffer


cdef bint is_dense(const DLTensor *tensor, bint in_c_order) noexcept:
    cdef i64 stride = 1
    cdef int step, axis
    for step in range(tensor.ndim if tensor.strides else 0):
        axis = tensor.ndim - 1 - step if in_c_order else step
        if tensor.shape[axis] > 1 and tensor.strides[axis] != stride:
            return False
        stride *= tensor.shape[axis]
    return True


cdef ForeignBuffer of_tensor(const DLTensor *tensor, int kind, bint is_refused, held):
    cdef i64 bits = tensor.bits * tensor.lanes
    cdef int axis
    for axis in range(tensor.ndim):
        bits *= tensor.shape[axis]
    if kind not in (HOST, CUDA, CUDA_HOST, ROCM_HOST, CUDA_MANAGED):
        raise BufferError(f"DLPack device type {kind} is neither host memory nor CUDA's")
    if is_refused:
        raise BufferError("dlpack: the array is read-only")
    if bits < 0 or (bits and not tensor.data):
        raise BufferError("dlpack: the array has no memory")
    if bits and not (is_dense(tensor, True) or is_dense(tensor, False)):
        raise BufferError("dlpack: buffer is not contiguous")
    cdef ForeignBuffer buffer
    if bits and kind == CUDA:
        buffer = DeviceBuffer.__new__(DeviceBuffer)
        buffer.gpu = primary_gpu(tensor.ordinal)
    elif bits and (kind == CUDA_MANAGED or (kind == CUDA_HOST and can_ask_driver())):
        buffer = by_pointer(tensor.data, False)
    else:
        buffer = ForeignBuffer.__new__(ForeignBuffer)
        if kind in (CUDA, CUDA_MANAGED) and can_ask_driver():  # it is empty, but a notification follows its stream
            buffer.gpu = primary_gpu(tensor.ordinal)
    buffer.address, buffer.nbytes, buffer.held = tensor.data + tensor.byte_offset, (bits + 7) // 8, held
    buffer.element = tensor.code, tensor.bits, tensor.lanes
    return buffer


cdef ForeignBuffer by_interface(array, bint writable):
    held = MPI.buffer.frombuffer(array, not writable)
    interface = array.__cuda_array_interface__
    cdef ForeignBuffer buffer = by_pointer(held.address if held.nbytes else 0, bool(interface.get("stream")))
    if not held.nbytes and can_ask_driver():
        buffer.gpu = current_gpu()
    buffer.address, buffer.nbytes, buffer.held, buffer.element = held.address, held.nbytes, held, interface["typestr"]
    buffer.stream = interface.get("stream") or LEGACY_STREAM  # Numba may say 0, for either default stream
    return buffer


@functools.cache
def can_ask_driver():
    """Pinned and empty arrays must also work without the bindings."""
    try:
        load_driver()
    except MPI.Exception:
        return False
    return True


cdef ForeignBuffer by_pointer(i64 address, bint has_stream):
    """An empty buffer of the kind that the driver says. Kernels may write even host memory that it doesn't know."""
    cdef int kind = 0, ordinal = 0, status
    cdef i64 context = 0
    cdef bint has_driver = address and driver.exists()
    if has_driver:
        load_driver()
        status = locate(address, &kind, &context, &ordinal)
        if status and status != NOT_INITIALIZED and status != INVALID_CONTEXT:
            raise driver.error(status, "cuPointerGetAttributes")
    cdef ForeignBuffer buffer = ForeignBuffer.__new__(ForeignBuffer)
    if kind > HOST_MEMORY:
        buffer = DeviceBuffer.__new__(DeviceBuffer)
    elif kind or (has_driver and has_stream):  # it serves every device, so its kernels are most likely this thread's
        buffer.gpu = current_gpu()
    if kind and buffer.gpu is None:  # pools and mapped pieces belong to no context
        buffer.gpu = gpu_of_context(context) if context else primary_gpu(ordinal)
    return buffer


cdef i64 handle_of(stream) except? -1:
    if isinstance(stream, int):
        return stream
    for name in ("cuda_stream", "ptr"):  # PyTorch's and CuPy's
        if hasattr(stream, name):
            return getattr(stream, name)
    if hasattr(stream, "__cuda_stream__"):
        return stream.__cuda_stream__()[1]
    if isinstance(stream, float) or not hasattr(stream, "__int__"):
        raise TypeError(f"a CUDA stream or its handle is required, not {type(stream).__name__}")
    return int(stream)


cdef Stream stream_named(thing):
    """A stream that the program has given."""
    cdef i64 handle = handle_of(thing), context = 0
    if handle < 0 or 2 < handle < 4096:
        raise ValueError(f"{handle} is not the handle of a CUDA stream")
    if handle <= 2 and hasattr(thing, "device_index"):  # PyTorch's default stream, of any device
        return primary_gpu(thing.device_index).stream(handle)
    load_driver()
    cdef int status = context_of(handle or LEGACY_STREAM, &context)
    if status:
        raise driver.error(status, "cuStreamGetCtx")
    return gpu_of_context(context).stream(handle)
