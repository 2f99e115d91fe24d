"""One window's device memory at one rank: what it exposes, and how it maps its neighbours'.

Exposing does all that needs this rank. It registers the memory with the agent, and writes a *descriptor* to shareable
memory, from which a neighbour maps it. Memory that can't be exported offers a bounce buffer in its place.

A neighbour counts itself in the descriptor for as long as it has read it, and lets go once that is marked withdrawn.
Until then the array is kept here, since the driver forbids freeing memory that is open elsewhere.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import struct
import zlib

from mpi4py import MPI

from osc_rdma._memory.device import driver
from osc_rdma._memory.device.exports import DeviceAllocation, Export, Import
from osc_rdma._memory.device.foreign import DeviceBuffer
from osc_rdma._memory.device.streams import Gpu, current_gpu, primary_gpu
from osc_rdma._memory.heap import Allocation
from osc_rdma._memory.view import View
from osc_rdma._system.wait import until
from osc_rdma._transports.cuda.device_server import ServedMemory
from osc_rdma._transports.interface import DeviceMapping, Registration, Transport

# Its readers; whether it is withdrawn; the device's UUID; the bounce buffer and the size of a slot; the export's size.
_DESCRIPTOR = struct.Struct("2q16s3q")
_LARGEST_SLOT, _ALL_SLOTS = 16 << 20, 128 << 20  # each neighbour has two slots
_WORTH_A_BOUNCE = 1 << 20
_still_read: list[object] = []  # of closed windows
_NEVER = ctypes.c_int64()
_UNMAPPED = DeviceMapping(withdrawn=ctypes.addressof(_NEVER))  # holds for any of a rank's memory


@dataclasses.dataclass
class _Exposed:
    buffer: DeviceBuffer
    served: ServedMemory
    descriptor: Allocation
    export: Export | None

    def word(self, index: int) -> ctypes.c_int64:
        return ctypes.c_int64.from_address(self.descriptor.address + 8 * index)


def _export(gpu: Gpu, address: int, size: int) -> Export | None:
    try:
        return Export(gpu, address, size)
    except (MPI.Exception, OSError):
        return None


class DeviceWindow(Transport):
    def __init__(self, cuda: Transport, maps: bool) -> None:
        super().__init__(cuda.team)
        self.name, self.priority, self.capabilities = cuda.name, cuda.priority, cuda.capabilities
        self.own, self.withdrawn, self.memory_kinds = {}, [], set()
        self._maps = maps and len(self.team.neighbours) > 1
        self._exposed: dict[int, _Exposed] = {}  # by the address of the descriptor
        self._bounces: dict[Gpu, tuple[DeviceAllocation, Export]] = {}
        self._slot = min(_ALL_SLOTS // 2 // len(self.team.neighbours), _LARGEST_SLOT) & -256

    def expose(self, buffer: DeviceBuffer) -> Registration:
        self.sweep()
        gpu, address, size = buffer.gpu, buffer.address, buffer.nbytes
        is_managed = driver.call(
            "cuPointerGetAttribute", driver.api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_IS_MANAGED, address
        )
        has_peers = all(_has_atomics(device, gpu.device) for device in driver.devices().values())
        uuid = bytes(driver.call("cuDeviceGetUuid", gpu.device).bytes)
        with contextlib.ExitStack() as undo:
            if export := _export(gpu, address, size) if self._maps else None:
                undo.callback(export.close)
            bounce = self._bounce(gpu) if self._maps and not export and size >= _WORTH_A_BOUNCE else None
            offer = bounce[1].description if bounce else export.description if export else b""
            start, room = (bounce[0].address, bounce[0].size) if bounce else (0, 0)
            descriptor = Allocation(_DESCRIPTOR.size + len(offer))
            memoryview(descriptor)[:] = _DESCRIPTOR.pack(0, 0, uuid, start, self._slot, len(offer)) + offer
            served = ServedMemory(gpu, address, size, start, room)
            undo.pop_all()
        self._exposed[descriptor.address] = _Exposed(buffer, served, descriptor, export)
        self.own[descriptor.address] = DeviceMapping(gpu, has_atomics=True, buffer=buffer)
        self.is_served |= self.team.spans_hosts or (self.team.size > 1 and not (export and has_peers))
        self.memory_kinds.add("cuda:managed" if is_managed else "cuda:device")
        return Registration(served.key, functools.partial(self._withdraw, descriptor.address), descriptor.address)

    def _bounce(self, gpu: Gpu) -> tuple[DeviceAllocation, Export] | None:
        """None if the device has no room for one. Pinned memory will do then."""
        if gpu not in self._bounces:
            try:
                memory = DeviceAllocation(gpu, 2 * self._slot * len(self.team.neighbours))
            except MPI.Exception:
                return None
            if export := _export(gpu, memory.address, memory.size):
                self._bounces[gpu] = memory, export
            else:
                memory.close()
        return self._bounces.get(gpu)

    def _withdraw(self, descriptor: int) -> None:
        exposed = self._exposed.pop(descriptor)
        del self.own[descriptor]
        exposed.word(1).value = True
        is_over = exposed.served.withdraw()
        self.withdrawn.append((exposed, is_over))
        until(is_over, self.team)
        self.sweep()

    def sweep(self) -> None:
        for _ in range(len(self.withdrawn)):  # an entry is out of the list while it is looked at, for other threads
            with contextlib.suppress(IndexError):
                exposed, is_over = entry = self.withdrawn.pop(0)
                if exposed.word(0).value or not is_over():
                    self.withdrawn.append(entry)
                elif exposed.export:
                    exposed.export.close()

    def close(self) -> None:
        """All neighbours have let go, unless a thread of theirs was amid a transfer."""
        for descriptor in list(self._exposed):
            self._withdraw(descriptor)
        self.sweep()
        _still_read.extend(self.withdrawn)
        while self._bounces:
            for each in reversed(self._bounces.popitem()[1]):
                each.close()

    def visible_devices(self) -> int:
        return 1 + zlib.crc32(b"".join(sorted(driver.devices()))) if self.own or _current_gpu() else 0

    def map_device(self, rank: int, descriptor: int, gpu: Gpu | None, is_served: bool) -> DeviceMapping:
        if not (self._maps and self.team.is_near(rank)):
            return _UNMAPPED
        try:
            segment = self.team.map(rank, descriptor)
        except MPI.Exception:  # the neighbour's files are closed to us
            return _UNMAPPED
        here = descriptor + segment.shift
        *_, uuid, bounce, slot, size = _DESCRIPTOR.unpack(ctypes.string_at(here, _DESCRIPTOR.size))
        gpu = gpu or next((each.gpu for each in self.own.values()), None) or _current_gpu()
        if gpu is None and is_served:  # a context would take much memory, and the program has yet to choose its device
            return DeviceMapping()
        mapping = DeviceMapping(withdrawn=here + 8, reader=View(here, _DESCRIPTOR.size, segment, here))
        with contextlib.suppress(MPI.Exception, OSError):  # the agent serves what can't be mapped
            if size and (reach := _reach(gpu, uuid)):
                opened = Import(
                    reach[0], ctypes.string_at(here + _DESCRIPTOR.size, size), self.team.addresses[rank].open
                )
                mapping.gpu, mapping.has_atomics, mapping.shift, mapping.close = *reach, opened.shift, opened.close
                mapping.bounce, mapping.slot = bounce and bounce + 2 * slot * self.team.position, slot
        return mapping


def _current_gpu() -> Gpu | None:
    try:
        return current_gpu()
    except MPI.Exception:  # a rank needs neither a driver nor the bindings to reach others' devices
        return None


def _reach(gpu: Gpu | None, uuid: bytes) -> tuple[Gpu, bool] | None:
    """The GPU that is to map memory of that device, and whether its atomics work there; or None."""
    device = driver.devices().get(uuid) if driver.exists() else None
    if device is None:  # it is hidden from this process, and the driver may or may not map it all the same
        return gpu and (gpu, False)
    gpu = gpu or primary_gpu(device)
    return (gpu, _has_atomics(gpu.device, device)) if _has_access(gpu.device, device) else None


def _has_access(device: int, home: int) -> bool:
    return device == home or bool(driver.call("cuDeviceCanAccessPeer", device, home))


def _has_atomics(device: int, home: int) -> bool:
    atomics = driver.api().CUdevice_P2PAttribute.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
    return device == home or (
        _has_access(device, home) and bool(driver.call("cuDeviceGetP2PAttribute", atomics, device, home))
    )
