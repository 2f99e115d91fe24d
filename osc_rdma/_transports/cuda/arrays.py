"""Recognise arrays that offer DLPack or `__cuda_array_interface__`, and wait for their producer's stream."""

from __future__ import annotations

from typing import Any

from mpi4py import MPI

from osc_rdma._transports.cuda import copies, driver

_HOST_KINDS, _CUDA_KINDS = (1, 3, 11), (2, 13)  # DLPack's: plain and pinned host memory; device and managed memory


class DeviceBuffer:
    """Holds an array on a device. It has no buffer protocol, so that the processor never follows its address."""

    def __init__(self, buffer: MPI.buffer) -> None:
        self.address, self.nbytes, self._buffer = buffer.address, buffer.nbytes, buffer


class _OnLegacyStream:
    """mpi4py asks a DLPack producer not to synchronise. This makes it order its work before the legacy stream's."""

    def __init__(self, array: Any) -> None:
        self.__dlpack_device__, self._array = array.__dlpack_device__, array

    def __dlpack__(self, stream: object = None, **options: object) -> object:
        return self._array.__dlpack__(stream=driver.LEGACY_STREAM, **options)


def may_be_on_device(array: Any) -> bool:
    if hasattr(array, "__dlpack_device__"):
        return int(array.__dlpack_device__()[0]) not in _HOST_KINDS
    return hasattr(array, "__cuda_array_interface__")


def acquire(array: Any, writable: bool) -> tuple[MPI.buffer, bool]:
    """The array's memory, ready to use, and whether it is on a device."""
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        kind = int(array.__dlpack_device__()[0])
        if kind not in _HOST_KINDS + _CUDA_KINDS:
            raise BufferError(f"DLPack device type {kind} is neither host memory nor CUDA's")
        buffer = MPI.buffer.frombuffer(_OnLegacyStream(array) if kind in _CUDA_KINDS else array, not writable)
        stream, maybe_device = driver.LEGACY_STREAM, kind in _CUDA_KINDS
    else:
        buffer = MPI.buffer.frombuffer(array, not writable)
        stream, maybe_device = array.__cuda_array_interface__.get("stream"), True
        if stream == 0:
            raise BufferError("cuda_array_interface: stream 0 is ambiguous, and not allowed")
    if not (maybe_device and buffer.nbytes and driver.is_device_pointer(buffer.address)):
        return buffer, False
    if stream is not None:
        driver.wait_for_stream(copies.context_of(buffer.address), stream)
    return buffer, True
