"""A transport's primitives, called as a window would call them: a plug-in's methods, or a built-in's endpoints."""

from __future__ import annotations

import abc
import contextlib
import functools
import mmap
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from osc_rdma._core.sync.remote_counters import control_size
from osc_rdma._memory.heap import Allocation
from osc_rdma._transports.endpoint import Endpoint
from osc_rdma._transports.interface import Atomics, Capabilities, Memory, Reach, Role, Transport
from osc_rdma._transports.plugin import base
from osc_rdma._transports.plugin.adapter import Adapter, check_limits
from osc_rdma.testing import _endpoints
from osc_rdma.testing._checks import RANK, SIZE, WORLD, Bytes, Failure

_T = TypeVar("_T")
_Remote = tuple[int, int, int]  # an address and its two keys
PAGE = mmap.PAGESIZE
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


class RemoteBuffer(NamedTuple):
    rank: int
    address: int
    key: int  # what the probe needs to find the registration

    def at(self, offset: int) -> RemoteBuffer:
        return self._replace(address=self.address + offset)


def probe_of(transport: Transport) -> Probe:
    return _PluginProbe(transport) if isinstance(transport, Adapter) else _EndpointProbe(transport)


class Probe(abc.ABC):
    """Making one, `register`, `deregister_oldest` and `close` are collective."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.able = transport.capabilities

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
            self.register_origin(memory)
        return memory

    @abc.abstractmethod
    def register(self, memory: Bytes) -> RemoteBuffer: ...
    @abc.abstractmethod
    def register_origin(self, memory: Bytes) -> None: ...
    @abc.abstractmethod
    def deregister_oldest(self) -> None: ...
    @abc.abstractmethod
    def put(self, source: Bytes, to: RemoteBuffer) -> None: ...
    @abc.abstractmethod
    def get(self, result: Bytes, at: RemoteBuffer) -> None: ...
    @abc.abstractmethod
    def fetch_add(self, word: RemoteBuffer, value: int) -> int: ...
    @abc.abstractmethod
    def compare_swap(self, word: RemoteBuffer, expected: int, value: int) -> int: ...
    @abc.abstractmethod
    def flush(self) -> None: ...
    @abc.abstractmethod
    def close(self) -> None: ...


class _PluginProbe(Probe):
    """One instance of a plug-in, without its adapter, which would hide some faults."""

    def __init__(self, transport: Adapter) -> None:
        super().__init__(transport)
        comm = WORLD.Dup()
        self._plugin: base.Transport = transport.kind(comm)
        comm.Free()
        check_limits(self._plugin)
        self.able = Capabilities(
            Reach.ANY,
            Atomics.OWN,
            get_alignment=self._plugin.get_alignment,
            put_alignment=self._plugin.put_alignment,
            max_fragment=self._plugin.max_fragment,
            registers_origin=self._plugin.registers_origin,
        )
        self._connected: set[int] = set()
        self._registered: list[tuple[int, Bytes]] = []

    def register(self, memory: Bytes) -> RemoteBuffer:
        key = self._plugin.register(memory.ctypes.data, memory.size)
        if not isinstance(key, int) or not 0 <= key < 1 << 63:
            raise Failure(f"register returned {key!r}, which is no integer from 0 to 2**63 - 1")
        if any(bool(other) != bool(key) for other, _ in self._registered):
            raise Failure("register returned 0 for one range and a key for another")
        self._registered.append((key, memory))
        return RemoteBuffer(RANK, memory.ctypes.data, key)

    def register_origin(self, memory: Bytes) -> None:
        self.register(memory)

    def deregister_oldest(self) -> None:
        self._plugin.deregister(self._registered[0][0])
        del self._registered[0]

    def put(self, source: Bytes, to: RemoteBuffer) -> None:
        self._call(to.rank, lambda: self._plugin.put(to.rank, source.data, to.address, to.key))

    def get(self, result: Bytes, at: RemoteBuffer) -> None:
        self._call(at.rank, lambda: self._plugin.get(at.rank, result.data, at.address, at.key))

    def fetch_add(self, word: RemoteBuffer, value: int) -> int:
        return self._call(word.rank, lambda: self._plugin.fetch_add(*word, value))

    def compare_swap(self, word: RemoteBuffer, expected: int, value: int) -> int:
        return self._call(word.rank, lambda: self._plugin.compare_swap(*word, expected, value))

    def flush(self) -> None:
        for rank in self._connected:
            self._call(rank, functools.partial(self._plugin.flush, rank), flushing=True)

    def close(self) -> None:
        WORLD.Barrier()
        while self._registered:
            self.deregister_oldest()
        self._plugin.close()

    def _call(self, rank: int, primitive: Callable[[], _T], flushing: bool = False) -> _T:
        while True:
            try:
                if rank not in self._connected:
                    self._plugin.connect(rank)
                    self._connected.add(rank)
                return primitive()
            except BlockingIOError:
                if not flushing:
                    self.flush()


class _Window:
    """An instance of a transport, with the same bytes as its `DATA` for transfers and its `COUNTERS` for atomics."""

    def __init__(self, transport: Transport, number: int, memory: Bytes) -> None:
        """Collective."""
        self._instance = instance = transport.open(number, ())
        self._ending = contextlib.ExitStack()
        self._ending.callback(instance.close)
        self._held: list[object] = [control := Allocation(control_size(SIZE)), memory]
        start = memory.ctypes.data
        data = self._register(Memory(Role.DATA, start, memory.size, control.address))
        # Counters begin with a bell, which atomics may ring. It goes in the spare page.
        counters = self._register(Memory(Role.COUNTERS, start - PAGE, memory.size + PAGE))
        self._remotes = WORLD.allgather({Role.DATA: data, Role.COUNTERS: counters})
        self.endpoints = [self._endpoint(rank) for rank in range(SIZE)]

    def add_origin(self, memory: Bytes) -> None:
        self._held.append(memory)
        self._register(Memory(Role.REGION, memory.ctypes.data, memory.size))

    def locate(self, place: RemoteBuffer, role: Role) -> tuple[Endpoint, _Remote, int]:
        remote = self._remotes[place.rank][role]
        return self.endpoints[place.rank], remote, place.address - remote[0]

    def close(self) -> None:
        self._instance.let_go()
        WORLD.Barrier()
        self._ending.close()

    def _register(self, memory: Memory) -> _Remote:
        registration = self._instance.register(memory)
        self._ending.callback(registration.release)
        return memory.address, registration.key, registration.rdma_key

    def _endpoint(self, rank: int) -> Endpoint:
        if self._instance.capabilities.maps:
            address = self._remotes[rank][Role.DATA][0]
            return _endpoints.MappedEndpoint(self._instance, rank, address)
        return self._instance.endpoint(rank)


class _EndpointProbe(Probe):
    """An instance takes each role once, so each registration has a window of its own, whose number is its key."""

    def __init__(self, transport: Transport) -> None:
        super().__init__(transport)
        self._windows: dict[int, _Window] = {}

    def register(self, memory: Bytes) -> RemoteBuffer:
        self.transport.team.windows += 1
        number = self.transport.team.windows
        self._windows[number] = _Window(self.transport, number, memory)
        return RemoteBuffer(RANK, memory.ctypes.data, number)

    def register_origin(self, memory: Bytes) -> None:
        for window in self._windows.values():
            window.add_origin(memory)

    def deregister_oldest(self) -> None:
        self._windows.pop(min(self._windows)).close()

    def put(self, source: Bytes, to: RemoteBuffer) -> None:
        _endpoints.put(*self._windows[to.key].locate(to, Role.DATA), source.data)

    def get(self, result: Bytes, at: RemoteBuffer) -> None:
        _endpoints.get(*self._windows[at.key].locate(at, Role.DATA), result.data)

    def fetch_add(self, word: RemoteBuffer, value: int) -> int:
        return _endpoints.fetch_add(*self._windows[word.key].locate(word, Role.COUNTERS), value)

    def compare_swap(self, word: RemoteBuffer, expected: int, value: int) -> int:
        return _endpoints.compare_swap(*self._windows[word.key].locate(word, Role.COUNTERS), expected, value)

    def flush(self) -> None:
        for window in self._windows.values():
            for endpoint in window.endpoints:
                _endpoints.flush(endpoint)

    def close(self) -> None:
        while self._windows:
            self.deregister_oldest()
