"""Recognise arrays that offer DLPack or `__cuda_array_interface__`, and their producer's stream."""

from __future__ import annotations

import ctypes
import struct
from typing import Any, NamedTuple

from mpi4py import MPI

from osc_rdma._memory.device import driver

_HOST_KINDS, _CUDA_KINDS = (1, 3, 11), (2, 13)  # DLPack's: plain and pinned host memory; device and managed memory
_TYPE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}  # of the element type, in what each capsule points to
_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DLPackType(NamedTuple):
    code: int
    bits: int
    lanes: int


class DeviceBuffer:
    """Holds an array on a device. It has no buffer protocol, so that the processor never follows its address."""

    def __init__(self, buffer: MPI.buffer, stream: int) -> None:
        self.address, self.nbytes, self.stream, self._buffer = buffer.address, buffer.nbytes, stream, buffer


class _Producer:
    """Stands between a DLPack array and mpi4py, which doesn't tell the element type, and in 4.0 drops the capsule."""

    element: DLPackType

    def __init__(self, array: Any, is_cuda: bool) -> None:
        self.__dlpack_device__ = array.__dlpack_device__
        self._array, self._is_cuda = array, is_cuda

    def __dlpack__(self, **options: object) -> object:
        if self._is_cuda:  # mpi4py asks it not to synchronise; this makes it order its work before the legacy stream's
            options["stream"] = driver.LEGACY_STREAM
        capsule = self._array.__dlpack__(**options)
        for name, offset in _TYPE_OFFSETS.items():
            if _is_capsule(capsule, name):
                fields = ctypes.string_at(_capsule_pointer(capsule, name) + offset, 4)
                self.element = DLPackType(*struct.unpack("BBH", fields))
        return capsule


def may_be_on_device(array: Any) -> bool:
    if hasattr(array, "__dlpack_device__"):
        return int(array.__dlpack_device__()[0]) not in _HOST_KINDS
    return hasattr(array, "__cuda_array_interface__")


def acquire(array: Any, writable: bool) -> tuple[MPI.buffer | DeviceBuffer, DLPackType | str]:
    """The array's memory, which is ready unless it is on a device; and its DLPack type or its `typestr`."""
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        kind = int(array.__dlpack_device__()[0])
        if kind not in _HOST_KINDS + _CUDA_KINDS:
            raise BufferError(f"DLPack device type {kind} is neither host memory nor CUDA's")
        producer = _Producer(array, kind in _CUDA_KINDS)
        buffer = MPI.buffer.frombuffer(producer, not writable)
        return _placed(buffer, driver.LEGACY_STREAM) if kind in _CUDA_KINDS else buffer, producer.element
    buffer = MPI.buffer.frombuffer(array, not writable)
    interface = array.__cuda_array_interface__
    if interface.get("stream") == 0:
        raise BufferError("cuda_array_interface: stream 0 is ambiguous, and not allowed")
    return _placed(buffer, interface.get("stream") or 0), interface["typestr"]


def _placed(buffer: MPI.buffer, stream: int) -> MPI.buffer | DeviceBuffer:
    if not buffer.nbytes:
        return buffer
    if driver.is_device_pointer(buffer.address):
        return DeviceBuffer(buffer, stream)
    # Kernels may write host memory too. It serves every device, so they are most likely in this thread's context.
    wait_for_stream(buffer.address, stream, stream and driver.current_context())
    return buffer


def wait_for_stream(address: int, stream: int, context: int = 0) -> None:
    """Until the kernels that make or use the memory at `address` have run. A stream of 0 is none."""
    if stream and (context or driver.knows(address)):
        driver.wait_for_stream(context or driver.context_of(address), stream)
