"""The calls of the CUDA driver that we use, through NVIDIA's `cuda-bindings`, with errors as exceptions."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from mpi4py import MPI

from osc_rdma._system.errors import Error

LEGACY_STREAM = 1
_HANDLE_SIZE = 64


class DriverError(Error):
    """`status` is the driver's name for what went wrong."""

    status = ""


class NoContext(Error):
    """The device has no context yet. We never make one: it takes much memory, and the program chooses its device."""


class Allocation(NamedTuple):
    """The whole of what `cuMemAlloc` gave. Arrays from a memory pool are parts of one."""

    number: int  # unique in the process for all time, unlike the address
    base: int
    handle: bytes
    uuid: bytes


@functools.cache
def _exists() -> bool:
    """Without a driver on this host, no pointer can be a device's."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


@functools.cache
def _api() -> Any:
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ImportError:
        raise Error(MPI.ERR_UNSUPPORTED_OPERATION, "GPU buffers need cuda-bindings: install osc_rdma[cuda]") from None


def _call(name: str, *arguments: object) -> Any:
    status, *results = getattr(_api(), name)(*arguments)
    if status:
        short = status.name == "CUDA_ERROR_OUT_OF_MEMORY"
        error = DriverError(MPI.ERR_NO_MEM if short else MPI.ERR_OTHER, f"{name} failed: {status.name}")
        error.status = status.name
        raise error
    return results[0] if len(results) == 1 else results


def _attribute(name: str, address: int) -> Any:
    return _call("cuPointerGetAttribute", getattr(_api().CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}"), address)


def is_in_use() -> bool:
    """Whether a device array may have been accepted here. If not, the bindings may be missing too."""
    return _api.cache_info().currsize > 0


def _memory_type(address: int) -> Any:
    """None for memory that CUDA doesn't know."""
    if not _exists():
        return None
    try:
        return _attribute("MEMORY_TYPE", address)
    except DriverError as error:
        if error.status in ("CUDA_ERROR_INVALID_VALUE", "CUDA_ERROR_NOT_INITIALIZED"):
            return None
        raise


def knows(address: int) -> bool:
    return _memory_type(address) is not None


def is_device_pointer(address: int) -> bool:
    kind = _memory_type(address)
    return kind is not None and bool(kind != _api().CUmemorytype.CU_MEMORYTYPE_HOST)


def current_context() -> int:
    """Zero if this thread has none."""
    try:
        return int(_call("cuCtxGetCurrent")) if _exists() else 0
    except DriverError:
        return 0


def context_of(address: int) -> int:
    """Memory from a stream-ordered pool belongs to no context, and is used in its device's primary one."""
    return int(_attribute("CONTEXT", address)) or _primary_context(_attribute("DEVICE_ORDINAL", address))


@functools.cache
def _primary_context(ordinal: int) -> int:
    device = _call("cuDeviceGet", ordinal)
    if not _call("cuDevicePrimaryCtxGetState", device)[1]:
        raise NoContext(MPI.ERR_OTHER, f"device {ordinal} has no context yet")
    return int(_call("cuDevicePrimaryCtxRetain", device))


@contextlib.contextmanager
def within(context: int) -> Iterator[None]:
    _call("cuCtxPushCurrent", context)
    try:
        yield
    finally:
        _call("cuCtxPopCurrent")


def wait_for_stream(context: int, stream: int) -> None:
    with within(context):
        _call("cuStreamSynchronize", stream)


@functools.cache
def own_stream(context: int) -> int:
    with within(context):
        return int(_call("cuStreamCreate", _api().CUstream_flags.CU_STREAM_NON_BLOCKING))


def copy(stream: int, to: int, source: int, size: int) -> None:
    """Begin a copy, in the current context. With unified addressing, either side may be host or device memory."""
    _call("cuMemcpyAsync", to, source, size, stream)


def copy_rows(stream: int, to: tuple[int, int], source: tuple[int, int], width: int, height: int) -> bool:
    """Likewise, for `height` rows. Each side is an address and a pitch. False if the driver refuses those."""
    plan = _api().CUDA_MEMCPY2D()
    plan.srcMemoryType = plan.dstMemoryType = _api().CUmemorytype.CU_MEMORYTYPE_UNIFIED
    (plan.dstDevice, plan.dstPitch), (plan.srcDevice, plan.srcPitch) = to, source
    plan.WidthInBytes, plan.Height = width, height
    try:
        _call("cuMemcpy2DAsync", plan, stream)
    except DriverError as error:
        if error.status != "CUDA_ERROR_INVALID_VALUE":  # the driver may refuse a pitch that it didn't choose
            raise
        return False
    return True


def allocate_pinned(context: int, size: int) -> int:
    with within(context):
        return int(_call("cuMemHostAlloc", size, _api().CU_MEMHOSTALLOC_PORTABLE))


def free_pinned(context: int, address: int) -> None:
    with within(context):
        _call("cuMemFreeHost", address)


def _uuid(device: object) -> bytes:
    return bytes(_call("cuDeviceGetUuid", device).bytes)


def export(address: int) -> Allocation:
    with within(context_of(address)):
        base = int(_call("cuMemGetAddressRange", address)[0])
        handle = _call("cuIpcGetMemHandle", base)
        uuid = _uuid(_call("cuDeviceGet", _attribute("DEVICE_ORDINAL", address)))
    return Allocation(
        int(_attribute("BUFFER_ID", address)), base, ctypes.string_at(handle.getPtr(), _HANDLE_SIZE), uuid
    )


def reaches(context: int, uuid: bytes) -> bool:
    """Whether the context can map memory of that device. Ordinals differ between processes, so they can't tell."""
    with within(context):
        own = _call("cuCtxGetDevice")
    devices = [_call("cuDeviceGet", ordinal) for ordinal in range(_call("cuDeviceGetCount"))]
    return any(
        _uuid(device) == uuid and (int(device) == int(own) or _call("cuDeviceCanAccessPeer", own, device))
        for device in devices
    )


def open_handle(context: int, handle: bytes) -> int:
    opaque = _api().CUipcMemHandle()
    ctypes.memmove(opaque.getPtr(), handle, _HANDLE_SIZE)
    with within(context):
        return int(_call("cuIpcOpenMemHandle", opaque, _api().CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS))


def close_handle(context: int, address: int) -> None:
    with within(context):
        _call("cuIpcCloseMemHandle", address)
