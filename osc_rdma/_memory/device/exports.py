"""Device memory that a neighbour can map: by an IPC handle, or piece by piece from descriptors. And memory of our own.

An export is described in a few bytes. A mapping by descriptors keeps the memory alive; one by a handle does not.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import resource
import struct
from collections.abc import Callable, Iterable, Iterator

from mpi4py import MPI

from osc_rdma._memory.device.driver import api, call, within
from osc_rdma._memory.device.streams import Gpu

_HEAD = struct.Struct("q64sq")  # the exporter's address of the first byte, the handle, and the number of pieces
_PIECE = struct.Struct("3q")  # a descriptor, its inode, and the size
_HANDLE_SIZE = 64


class _Resource:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self._undo = gpu, contextlib.ExitStack()

    def close(self) -> None:
        """This never raises: a context that has failed holds nothing any more."""
        with contextlib.suppress(MPI.Exception), within(self.gpu.context):
            self._undo.close()

    def close_when_idle(self) -> None:
        """For memory that kernels of any stream may still be using. The driver doesn't wait for those."""
        with contextlib.suppress(MPI.Exception), within(self.gpu.context):
            call("cuCtxSynchronize")
        self.close()

    def forbid_writes(self) -> None:
        """Of memory that is mapped piece by piece."""
        with within(self.gpu.context):
            self._allow(api().CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READ)

    @contextlib.contextmanager
    def _making(self) -> Iterator[None]:
        with within(self.gpu.context), self._undo:
            yield
            undo = self._undo.pop_all()
        self._undo = undo

    def _map(self, handles: Iterable[object], sizes: list[int]) -> int:
        """Map allocations in a row, and give up their handles."""
        base = at = int(call("cuMemAddressReserve", sum(sizes), 0, 0, 0))
        self._undo.callback(call, "cuMemAddressFree", base, sum(sizes))
        for handle, size in zip(handles, sizes, strict=True):
            try:
                call("cuMemMap", at, size, 0, handle, 0)
            finally:
                call("cuMemRelease", handle)
            self._undo.callback(call, "cuMemUnmap", at, size)
            at += size
        self._mapped = base, sum(sizes)
        self._allow(api().CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
        return base

    def _allow(self, flags: object) -> None:
        access = api().CUmemAccessDesc()
        access.location.type, access.location.id = api().CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, self.gpu.device
        access.flags = flags
        call("cuMemSetAccess", *self._mapped, [access], 1)


def _by_descriptor() -> object:
    return api().CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


class DeviceAllocation(_Resource):
    """Memory that can always be exported, and that goes with its last mapping. It is not zeroed."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        super().__init__(gpu)
        wanted = api().CUmemAllocationProp()
        wanted.type = api().CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        wanted.location.type, wanted.location.id = api().CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, gpu.device
        wanted.requestedHandleTypes = _by_descriptor()
        least = api().CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        with self._making():
            self.size = size + -size % call("cuMemGetAllocationGranularity", wanted, least)
            # A generator, so that no handle is made unless there are addresses for it.
            self.address = self._map((call("cuMemCreate", self.size, wanted, 0) for _ in range(1)), [self.size])


class HostPages(_Resource):
    """Pins a mapping, and keeps it until `close`. The GPU reaches its byte `offset` at `address`."""

    def __init__(self, gpu: Gpu, mapping: mmap.mmap, offset: int) -> None:
        super().__init__(gpu)
        start = MPI.buffer(mapping).address
        with self._making():
            self._undo.callback(mapping.close)
            call("cuMemHostRegister", start, len(mapping), api().CU_MEMHOSTREGISTER_DEVICEMAP)
            self._undo.callback(call, "cuMemHostUnregister", start)
            self.address = int(call("cuMemHostGetDevicePointer", start, 0)) + offset


class Export(_Resource):
    """Of the allocations under a range. Raises for managed memory and for pools, which the driver doesn't export."""

    def __init__(self, gpu: Gpu, address: int, size: int) -> None:
        super().__init__(gpu)
        with self._making():
            base, length = map(int, call("cuMemGetAddressRange", address))
            status, handle = api().cuIpcGetMemHandle(base)
            if not status and address + size <= base + length:
                self.description = _HEAD.pack(base, ctypes.string_at(handle.getPtr(), _HANDLE_SIZE), 0)
            else:
                pieces = self._export_pieces(base, address + size)
                self.description = _HEAD.pack(base, b"", len(pieces)) + b"".join(pieces)

    def _export_pieces(self, at: int, end: int) -> list[bytes]:
        pieces = []
        while at < end:
            handle = call("cuMemRetainAllocationHandle", at)
            try:
                fd = int(call("cuMemExportToShareableHandle", handle, _by_descriptor(), 0))
            finally:
                call("cuMemRelease", handle)
            self._undo.callback(os.close, fd)
            os.set_inheritable(fd, False)
            if fd > resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 4:
                raise OSError("the program would be left with too few descriptors")
            size = int(call("cuMemGetAddressRange", at)[1])
            pieces.append(_PIECE.pack(fd, os.fstat(fd).st_ino, size))
            at += size
        return pieces


class Import(_Resource):
    """A neighbour's export, whose addresses plus `shift` are those here. `borrow` opens one of its descriptors."""

    def __init__(self, gpu: Gpu, description: bytes, borrow: Callable[[int, int], int]) -> None:
        super().__init__(gpu)
        base, raw, count = _HEAD.unpack_from(description)
        pieces = list(_PIECE.iter_unpack(description[_HEAD.size :][: count * _PIECE.size]))
        with self._making():
            if pieces:
                handles = (_import(borrow(fd, inode)) for fd, inode, _ in pieces)
                here = self._map(handles, [size for _, _, size in pieces])
            else:  # the driver counts how often a handle is open
                handle = api().CUipcMemHandle()
                ctypes.memmove(handle.getPtr(), raw, _HANDLE_SIZE)
                here = int(call("cuIpcOpenMemHandle", handle, api().CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS))
                self._undo.callback(call, "cuIpcCloseMemHandle", here)
        self.shift: int = here - base


def _import(fd: int) -> object:
    try:
        return call("cuMemImportFromShareableHandle", fd, _by_descriptor())
    finally:
        os.close(fd)
