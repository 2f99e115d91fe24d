"""A plug-in, written in Python to the public contract of base.py, as a transport like any other."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import TypeVar

from mpi4py import MPI

from osc_rdma._datatypes.runs import Runs
from osc_rdma._system import wait
from osc_rdma._system.errors import Error, as_error, lost
from osc_rdma._system.guard import Guard
from osc_rdma._team.team import Team
from osc_rdma._transports.endpoint import Endpoint
from osc_rdma._transports.interface import (
    UNREGISTERED,
    Atomics,
    Capabilities,
    Memory,
    Reach,
    Registration,
    Transport,
)
from osc_rdma._transports.plugin import base
from osc_rdma._transports.python_endpoint import PythonEndpoint
from osc_rdma._transports.registrations import Registrations, whole_pages

_T = TypeVar("_T")
_LARGEST_ALIGNMENT = 4096
_LIMITS = "get_alignment", "put_alignment", "max_fragment", "registers_origin"


def check_limits(instance: base.Transport) -> None:
    """Raise unless some fragment satisfies all that the plug-in declares."""
    largest = instance.max_fragment
    for alignment in (instance.get_alignment, instance.put_alignment):
        if alignment.bit_count() != 1 or not 0 < alignment <= min(_LARGEST_ALIGNMENT, largest):
            allowed = f"a power of two up to {_LARGEST_ALIGNMENT}, and up to its largest fragment of {largest} bytes"
            raise Error(MPI.ERR_OTHER, f"transport {instance.name} declares the alignment {alignment}, not {allowed}")


def capabilities_of(instance: base.Transport) -> Capabilities:
    return dataclasses.replace(Adapter.capabilities, **{name: getattr(instance, name) for name in _LIMITS})


class Adapter(Transport):
    capabilities = Capabilities(Reach.ANY, Atomics.OWN, strides=False)

    def __init__(self, team: Team, kind: type[base.Transport]) -> None:
        super().__init__(team)
        self.name, self.priority, self.kind = kind.name, kind.priority, kind

    def refusal(self) -> str | None:
        return self.kind.unreachable(list(self.team.hosts))

    def open(self, window: int, ruled_out: Collection[str]) -> Transport:
        return _Instance(self.team, self.kind)


class _Instance(Adapter):
    """The plug-in's instance for one window. It gets one call at a time."""

    def __init__(self, team: Team, kind: type[base.Transport]) -> None:
        super().__init__(team, kind)
        self.plugin = kind(team.comm)
        self.capabilities = capabilities_of(self.plugin)
        self._guard = Guard(team, reentrant=True)
        self._registrations = Registrations(self._register, self._guard)
        self._connected: set[int] = set()
        self._unflushed: set[int] = set()

    def register(self, memory: Memory) -> Registration:
        check_limits(self.plugin)  # not in the constructor, whose failure would leave the plug-in open
        return self._registrations.acquire(whole_pages(memory.address, memory.size)) if memory.size else UNREGISTERED

    def endpoint(self, rank: int) -> Endpoint:
        return _Endpoint(self, rank)

    def close(self) -> None:
        with self._guard:
            try:
                self._registrations.clear()
            finally:
                self.plugin.close()

    def begin(self, move: Callable[..., None], rank: int, *arguments: object) -> None:
        with self._guard:
            self.call(move, rank, *arguments)
            self._unflushed.add(rank)

    def flush(self, rank: int) -> None:
        with self._guard:
            if rank in self._unflushed:
                self.call(self.plugin.flush, rank, is_flush=True)
                self._unflushed.remove(rank)

    def call(self, primitive: Callable[..., _T], rank: int, *arguments: object, is_flush: bool = False) -> _T:
        def attempt() -> tuple[_T] | None:
            try:
                if rank not in self._connected:
                    self.plugin.connect(rank)
                    self._connected.add(rank)
                return (primitive(rank, *arguments),)
            except BlockingIOError:
                for each in [] if is_flush else list(self._unflushed):
                    self.flush(each)
                return None

        with self._guard:
            try:
                return (attempt() or wait.until(attempt, self.team, rank))[0]
            except ConnectionError as error:
                raise lost(rank, f"transport {self.name}: {error}") from error
            except OSError as error:
                raise Error(as_error(error).Get_error_class(), f"transport {self.name}: {error}") from error

    def _register(self, address: int, size: int) -> Registration:
        try:
            key = self.plugin.register(address, size)
        except (OSError, MemoryError) as error:
            raise Error(MPI.ERR_NO_MEM, f"transport {self.name} cannot register {size} bytes: {error}") from error
        return Registration(key, functools.partial(self.plugin.deregister, key))


class _Endpoint(PythonEndpoint):
    """It declares no strides, so it is given no runs."""

    def __init__(self, instance: _Instance, rank: int) -> None:
        super().__init__(instance, rank)
        self._instance, self._plugin = instance, instance.plugin

    def write(self, source: memoryview, address: int, key: int, runs: Runs | None, tracked: bool) -> None:
        self._instance.begin(self._plugin.put, self.rank, source, address, key)

    def read(self, result: memoryview, address: int, key: int, runs: Runs | None, tracked: bool) -> None:
        self._instance.begin(self._plugin.get, self.rank, result, address, key)

    def complete(self, local: bool) -> None:
        self._instance.flush(self.rank)

    def add_to(self, address: int, key: int, value: int) -> int:
        return self._instance.call(self._plugin.fetch_add, self.rank, address, key, value)

    def swap(self, address: int, key: int, expected: int, value: int) -> int:
        return self._instance.call(self._plugin.compare_swap, self.rank, address, key, expected, value)
