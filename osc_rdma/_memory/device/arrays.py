"""Recognise arrays that offer DLPack or `__cuda_array_interface__`, and wait for their producer's stream."""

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

    def __init__(self, buffer: MPI.buffer) -> None:
        self.address, self.nbytes, self._buffer = buffer.address, buffer.nbytes, buffer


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


def acquire(array: Any, writable: bool) -> tuple[MPI.buffer, bool, DLPackType | str]:
    """The array's memory, ready to use; whether it is on a device; and its DLPack type or its `typestr`."""
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        kind = int(array.__dlpack_device__()[0])
        if kind not in _HOST_KINDS + _CUDA_KINDS:
            raise BufferError(f"DLPack device type {kind} is neither host memory nor CUDA's")
        producer = _Producer(array, kind in _CUDA_KINDS)
        buffer = MPI.buffer.frombuffer(producer, not writable)
        return buffer, kind in _CUDA_KINDS and _make_ready(buffer, driver.LEGACY_STREAM), producer.element
    buffer = MPI.buffer.frombuffer(array, not writable)
    interface = array.__cuda_array_interface__
    if interface.get("stream") == 0:
        raise BufferError("cuda_array_interface: stream 0 is ambiguous, and not allowed")
    return buffer, _make_ready(buffer, interface.get("stream")), interface["typestr"]


def _make_ready(buffer: MPI.buffer, stream: int | None) -> bool:
    """Wait for the stream, whose kernels may write host memory too. Return whether the memory is on a device."""
    if not buffer.nbytes:
        return False
    on_device = driver.is_device_pointer(buffer.address)
    if stream is not None:
        # Host memory serves every device, so its producer is more likely in this thread's context than in its own.
        context = 0 if on_device else driver.current_context()
        if not context and driver.knows(buffer.address):
            context = driver.context_of(buffer.address)
        if context:
            driver.wait_for_stream(context, stream)
    return on_device
