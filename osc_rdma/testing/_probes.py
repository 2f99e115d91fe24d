"""A transport's primitives, called as a window would call them: a plug-in's methods, or a built-in's endpoints."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from osc_rdma._core.sync.remote_counters import control_size
from osc_rdma._memory.heap import Allocation
from osc_rdma._transports.endpoint import Endpoint
from osc_rdma._transports.interface import Memory, Role, Transport
from osc_rdma._transports.plugin import base
from osc_rdma._transports.plugin.adapter import Adapter, capabilities_of, check_limits
from osc_rdma.testing import _endpoints
from osc_rdma.testing._checks import RANK, SIZE, WORLD, Bytes, Failure

_T = TypeVar("_T")
_Remote = tuple[int, int, int]  # an address and its two keys
PAGE = mmap.PAGESIZE
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


class RemoteBuffer(NamedTuple):
    rank: int
    address: int
    key: int

    def at(self, offset: int) -> RemoteBuffer:
        return self._replace(address=self.address + offset)


class Probe:
    """One instance of a transport. A plug-in's is without its adapter, which would hide some faults.

    Making one, `register`, `deregister_oldest` and `close` are collective.
    """

    def __init__(self, transport: Transport) -> None:
        self.transport, comm = transport, WORLD.Dup()
        self._plugin = transport.kind(comm) if isinstance(transport, Adapter) else _BuiltIn(transport)
        comm.Free()
        check_limits(self._plugin)
        self.able = capabilities_of(self._plugin) if isinstance(transport, Adapter) else transport.capabilities
        self.unit = max(self.able.get_alignment, self.able.put_alignment)  # the least that both can move
        self._connected: set[int] = set()
        self._registered: list[tuple[int, Bytes]] = []

    def pages(self, size: int) -> Bytes:
        """Zeroed memory that the transport can reach, with a spare page before it."""
        size += PAGE + -size % PAGE
        block = Allocation(size, PAGE) if self.able.maps else mmap.mmap(-1, size, mmap.MAP_PRIVATE | _NO_RESERVE)
        return np.frombuffer(memoryview(block), np.uint8)[PAGE:]

    def expose(self, size: int) -> tuple[Bytes, list[RemoteBuffer]]:
        """Collective: zeroed memory, and where each rank has its own."""
        memory = self.pages(size)
        return memory, WORLD.allgather(self.register(memory))

    def buffer(self, size: int) -> Bytes:
        memory = self.pages(size)
        if self.able.registers_origin:
            self._plugin.add_origin(memory) if isinstance(self._plugin, _BuiltIn) else self.register(memory)
        return memory

    def register(self, memory: Bytes) -> RemoteBuffer:
        key = self._plugin.register(memory.ctypes.data, memory.size)
        if not isinstance(key, int) or not 0 <= key < 1 << 63:
            raise Failure(f"register returned {key!r}, which is no integer from 0 to 2**63 - 1")
        if any(bool(other) != bool(key) for other, _ in self._registered):
            raise Failure("register returned 0 for one range and a key for another")
        self._registered.append((key, memory))
        return RemoteBuffer(RANK, memory.ctypes.data, key)

    def deregister_oldest(self) -> None:
        self._plugin.deregister(self._registered[0][0])
        del self._registered[0]

    def put(self, source: Bytes, to: RemoteBuffer) -> None:
        self._call(self._plugin.put, to.rank, source.data, to.address, to.key)

    def get(self, result: Bytes, at: RemoteBuffer) -> None:
        self._call(self._plugin.get, at.rank, result.data, at.address, at.key)

    def fetch_add(self, word: RemoteBuffer, value: int) -> int:
        return self._call(self._plugin.fetch_add, *word, value)

    def compare_swap(self, word: RemoteBuffer, expected: int, value: int) -> int:
        return self._call(self._plugin.compare_swap, *word, expected, value)

    def flush(self) -> None:
        for rank in self._connected:
            self._call(self._plugin.flush, rank, flushing=True)

    def close(self) -> None:
        WORLD.Barrier()
        while self._registered:
            self.deregister_oldest()
        self._plugin.close()

    def _call(self, primitive: Callable[..., _T], rank: int, *arguments: object, flushing: bool = False) -> _T:
        while True:
            try:
                if rank not in self._connected:
                    self._plugin.connect(rank)
                    self._connected.add(rank)
                return primitive(rank, *arguments)
            except BlockingIOError:
                if not flushing:
                    self.flush()


class _Window:
    """An instance of a transport, with the same bytes as its `DATA` for transfers and its `COUNTERS` for atomics."""

    def __init__(self, transport: Transport, number: int, address: int, size: int) -> None:
        """Collective."""
        self._instance = transport.open(number, ())
        self._ending = contextlib.ExitStack()
        self._ending.callback(self._instance.close)
        self.held: list[object] = [control := Allocation(control_size(SIZE))]
        data = self.register(Memory(Role.DATA, address, size, control.address))
        # Counters begin with a bell, which atomics may ring. It goes in the spare page.
        counters = self.register(Memory(Role.COUNTERS, address - PAGE, size + PAGE))
        self._remotes = WORLD.allgather({Role.DATA: data, Role.COUNTERS: counters})
        if transport.capabilities.maps:
            addresses = enumerate(WORLD.allgather(address))
            self.endpoints: list[Endpoint] = [_endpoints.MappedEndpoint(self._instance, *each) for each in addresses]
        else:
            self.endpoints = [self._instance.endpoint(rank) for rank in range(SIZE)]

    def register(self, memory: Memory) -> _Remote:
        registration = self._instance.register(memory)
        self._ending.callback(registration.release)
        return memory.address, registration.key, registration.rdma_key

    def locate(self, rank: int, address: int, role: Role) -> tuple[Endpoint, _Remote, int]:
        remote = self._remotes[rank][role]
        return self.endpoints[rank], remote, address - remote[0]

    def close(self) -> None:
        WORLD.Barrier()
        self._ending.close()


class _BuiltIn(base.Transport):
    """A built-in as a plug-in. An instance takes each role once, so each key is the number of a window of its own."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._windows: dict[int, _Window] = {}

    def register(self, address: int, size: int) -> int:
        self._transport.team.windows += 1
        number = self._transport.team.windows
        self._windows[number] = _Window(self._transport, number, address, size)
        return number

    def add_origin(self, memory: Bytes) -> None:
        """Unlike `register`, this is not collective."""
        for window in self._windows.values():
            window.held.append(memory)
            window.register(Memory(Role.REGION, memory.ctypes.data, memory.size))

    def deregister(self, key: int) -> None:
        self._windows.pop(key).close()

    def put(self, rank: int, source: memoryview, address: int, key: int) -> None:
        _endpoints.put(*self._windows[key].locate(rank, address, Role.DATA), source)

    def get(self, rank: int, result: memoryview, address: int, key: int) -> None:
        _endpoints.get(*self._windows[key].locate(rank, address, Role.DATA), result)

    def fetch_add(self, rank: int, address: int, key: int, value: int) -> int:
        return _endpoints.fetch_add(*self._windows[key].locate(rank, address, Role.COUNTERS), value)

    def compare_swap(self, rank: int, address: int, key: int, expected: int, value: int) -> int:
        return _endpoints.compare_swap(*self._windows[key].locate(rank, address, Role.COUNTERS), expected, value)

    def flush(self, rank: int) -> None:
        for window in self._windows.values():
            _endpoints.flush(window.endpoints[rank])
