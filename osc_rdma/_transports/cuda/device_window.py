"""One window's device memory at one rank: what it exposes, and how it reaches its peers'.

The first access to a peer's region asks for it. The peer accepts with an IPC handle, refuses, or is not ready; the
last two end in staging. A peer that withdraws a region first makes every rank that asked for it let go.
"""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI

from osc_rdma._datatypes.runs import Runs, blocks
from osc_rdma._memory.device import copies, driver
from osc_rdma._memory.view import View
from osc_rdma._system.errors import Error
from osc_rdma._team.rpc import Rpc
from osc_rdma._transports.cuda import imports
from osc_rdma._transports.endpoint import Endpoint
from osc_rdma._transports.interface import UNREGISTERED, Memory, Registration, Role, Transport
from osc_rdma._transports.python_endpoint import PythonEndpoint

_TRIES, _BETWEEN_TRIES = 5, 0.01
_STAGED = 4 << 20  # bytes in a message, unless the target is not contiguous


def _is_on_device(local: int) -> bool:
    return driver.is_in_use() and driver.is_device_pointer(local)


class _Endpoint(PythonEndpoint):
    def __init__(self, window: DeviceWindow, rank: int) -> None:
        super().__init__(window, rank)
        self._window = window

    def write(self, source: memoryview, address: int, key: int, runs: Runs | None, tracked: bool) -> None:
        self._window.move(self.rank, MPI.buffer(source), address, key, runs, True)

    def read(self, result: memoryview, address: int, key: int, runs: Runs | None, tracked: bool) -> None:
        self._window.move(self.rank, MPI.buffer(result), address, key, runs, False)

    def complete(self, local: bool) -> None:
        self._window.finish_copies()


class DeviceWindow(Transport):
    """The transport's instance for one window. A key is the address of the target's region."""

    def __init__(self, cuda: Transport, rpc: Rpc, window: int, allows_ipc: bool, leave: Callable[[], None]) -> None:
        super().__init__(cuda.team)
        self.name, self.priority, self.capabilities = cuda.name, cuda.priority, cuda.capabilities
        self._rpc, self._window, self._allows_ipc, self._leave = rpc, window, allows_ipc, leave
        self._exposed: dict[int, tuple[int, set[int]]] = {}  # by key: the size, and the ranks that have asked for it
        self._mappings: dict[tuple[int, int], imports.Mapping | None] = {}  # by rank and key; None: staged
        self._unfinished: set[int] = set()  # contexts
        self._lock = threading.RLock()  # never held while asking
        self._handshake = threading.Lock()

    def register(self, memory: Memory) -> Registration:
        self._exposed[memory.address] = memory.size, set()
        # A window's fixed memory goes only after all peers have let go of it.
        release = functools.partial(self._withdraw, memory.address)
        return Registration(memory.address, release if memory.role is Role.REGION else UNREGISTERED.release)

    def endpoint(self, rank: int) -> Endpoint:
        return _Endpoint(self, rank)

    def let_go(self) -> None:
        for rank, key in list(self._mappings):
            self._let_go(rank, key)

    def close(self) -> None:
        self._leave()

    def finish_copies(self) -> None:
        with self._lock:
            for context in self._unfinished:
                copies.finish(context)
            self._unfinished.clear()

    def _withdraw(self, address: int) -> None:
        """Return only once no peer has the region mapped or is copying to it."""
        with self._lock:
            _, askers = self._exposed.pop(address)
        self._let_go(self.team.rank, address)
        for rank in askers:
            self._ask(rank, "let go", address)

    def _ask(self, rank: int, *question: object, **options: Any) -> Any:
        return self._rpc.ask(rank, self._window, *question, **options)

    def move(self, rank: int, local: MPI.buffer, address: int, key: int, runs: Runs | None, writing: bool) -> None:
        if (rank, key) not in self._mappings:
            self._connect(rank, key, local.address)
        with self._lock:
            if mapping := self._mappings.get((rank, key)):
                self._unfinished.add(mapping.context)
                mapped = address + mapping.shift
                return copies.begin(mapping.context, local.address, local.nbytes, mapped, runs, writing)
        step = _STAGED if runs is None else local.nbytes
        for done in range(0, local.nbytes, step):
            size = min(step, local.nbytes - done)
            self._stage(rank, local.address + done, size, (key, address + done, runs), writing)

    def _connect(self, rank: int, key: int, local: int) -> None:
        if rank == self.team.rank:
            self._mappings[rank, key] = imports.Mapping(driver.context_of(key))
            return
        if not (self._allows_ipc and self.team.is_near(rank)):
            return
        context = driver.context_of(local) if _is_on_device(local) else driver.current_context()
        with self._handshake:  # threads that come at once ask once
            for attempt in range(_TRIES if context else 0):
                if (rank, key) in self._mappings:
                    return
                time.sleep(attempt * _BETWEEN_TRIES)
                self._ask(rank, "open", key, then=functools.partial(self._accept, rank, key, context, attempt))

    def _accept(self, rank: int, key: int, context: int, attempt: int, answer: tuple[bool, Any]) -> None:
        is_ready, allocation = answer
        with self._lock:
            if (rank, key) not in self._mappings and (is_ready or attempt == _TRIES - 1):
                self._mappings[rank, key] = allocation and imports.acquire(self.team.nonces[rank], allocation, context)

    def _let_go(self, rank: int, key: int) -> None:
        with self._lock:
            mapping = self._mappings.pop((rank, key), None)
            self.finish_copies()
            if mapping:
                mapping.release()

    def _stage(self, rank: int, local: int, size: int, target: tuple[int, int, Runs | None], writing: bool) -> None:
        on_device = _is_on_device(local)
        host = copies.pinned(local, size) if on_device else View(local, size, None)
        if writing:
            if on_device:
                copies.from_device(host, local)
            self._ask(rank, "move", *target, size, bytes(host))
        else:
            memoryview(host)[:] = self._ask(rank, "move", *target, size, None)
            if on_device:
                copies.to_device(host, local)

    def answer(self, rank: int, question: str, key: int, *words: Any) -> object:
        if question == "let go":
            self._let_go(rank, key)
            return None
        with self._lock:
            if key not in self._exposed:
                raise Error(MPI.ERR_RMA_RANGE, f"device memory at {key:#x} is not attached on rank {self.team.rank}")
            return self._open_for(rank, key) if question == "open" else self._move_for(key, *words)

    def _open_for(self, rank: int, key: int) -> tuple[bool, driver.Allocation | None]:
        """Whether this rank is ready to answer, and the allocation unless it refuses."""
        self._exposed[key][1].add(rank)
        try:
            return True, driver.export(key)
        except driver.NoContext:
            return False, None
        except driver.DriverError:  # managed memory, or a kind of pool that has no such handles
            return True, None

    def _move_for(self, key: int, address: int, runs: Runs | None, size: int, data: bytes | None) -> bytes | None:
        end = address + (size if runs is None else int(np.add(*blocks(runs)).max()))
        if address < key or end > key + self._exposed[key][0]:
            raise Error(MPI.ERR_RMA_RANGE, f"bytes {address:#x}..{end:#x} are not attached on rank {self.team.rank}")
        host = copies.pinned(key, size)
        if data is None:
            copies.from_device(host, address, runs)
            return bytes(host)
        memoryview(host)[:] = data
        copies.to_device(host, address, runs)
        return None
