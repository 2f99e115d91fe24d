"""`strict`: a transport that behaves as the least forgiving RDMA card would.

It refuses what is unregistered, unaligned or too large. Puts and gets touch neither end before their flush, and then
land in random order. An inner window on the built-in transports moves the bytes. It exposes the whole address space,
so nothing goes to it before the key has been found in the target's table of registrations.

Every job imports this module, as it does all entry points: keep that cheap.
"""

from __future__ import annotations

import errno
import mmap
import os
import random
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

import osc_rdma
from osc_rdma._system.errors import Error
from osc_rdma._team.agreement import agree, gather
from osc_rdma._transports.interface import Atomics
from osc_rdma._transports.plugin.base import Transport
from osc_rdma._transports.selection import BUILT_IN

__all__ = ["Strict"]

_INNER = [kind for kind in BUILT_IN if kind.capabilities.atomics is not Atomics.OWN and not kind.capabilities.devices]
_INNER_HINTS = {"osc_rdma_transports": ",".join(kind.name for kind in _INNER), "osc_rdma_accumulate": "auto"}
_SLOTS = 1 << 18
_ENTRY = 24  # a key, and the start and end of its range
_FIRST_SERIAL = 1 << 44  # keys use all 63 bits
_POISON = b"\xdb"
_Move = tuple[Callable[..., None], memoryview, int, int]  # the inner `Put` or `Get`, a buffer, an address and a key


class _Settings(NamedTuple):
    alignment: int = 8
    fragment: int = 1024
    seed: int = 0
    fail: int = 0  # which registration of each window fails, counting from 1
    depth: int = 256  # puts and gets that may be pending


def _read_settings() -> _Settings:
    text = os.environ.get("OSC_RDMA_STRICT", "")
    try:
        pairs = (item.split("=") for item in text.split(",") if item)
        chosen = _Settings(**{name.strip(): int(value) for name, value in pairs})
        if chosen.alignment in (4, 8, 64) and chosen.fragment >= chosen.alignment and chosen.depth > 0 <= chosen.fail:
            return chosen
    except (TypeError, ValueError):
        pass
    valid = "alignment=4, 8 or 64; fragment=BYTES, at least that; seed=N; fail=N; depth=N, at least 1"
    raise Error(MPI.ERR_INFO_VALUE, f"OSC_RDMA_STRICT must be a list, with commas, of: {valid}; not {text!r}")


class Strict(Transport):
    name = "strict"
    priority = -1
    registers_origin = True

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._settings = settings = agree(comm, _read_settings)
        self.get_alignment = self.put_alignment = settings.alignment
        self.max_fragment = settings.fragment
        self._random = random.Random(f"{settings.seed} {comm.rank}")
        self._table = np.frombuffer(mmap.mmap(-1, _SLOTS * _ENTRY, mmap.MAP_PRIVATE), np.int64).reshape(-1, 3)
        self._tables = gather(comm, [self._table.ctypes.data])
        self._ranges: dict[int, range] = {}  # by key
        self._free_slots: list[int] = []
        self._attempts = 0
        self._pending: dict[int, list[_Move]] = {}  # has the ranks that are connected

        info = MPI.Info.Create(_INNER_HINTS)
        try:
            self._inner = osc_rdma.Win.Create_dynamic(info, comm)
        finally:
            info.Free()
        self._inner.Attach(MPI.buffer.fromaddress(mmap.PAGESIZE, 1 << 62))
        self._inner.Lock_all(MPI.MODE_NOCHECK)
        comm.Barrier()

    def connect(self, rank: int) -> None:
        if rank in self._pending:
            raise OSError(errno.EISCONN, f"rank {rank} is connected already")
        self._pending[rank] = []

    def register(self, address: int, size: int) -> int:
        if size <= 0 or (address | size) % mmap.PAGESIZE:
            raise OSError(errno.EINVAL, f"bytes {address:#x}..{address + size:#x} are not whole pages")
        self._attempts += 1
        if self._attempts == self._settings.fail:
            raise OSError(errno.ENOMEM, f"registration {self._attempts} fails, as OSC_RDMA_STRICT asks")
        if len(self._ranges) == _SLOTS:
            raise OSError(errno.ENOMEM, f"all {_SLOTS} registrations are in use")
        slot = self._free_slots.pop() if self._free_slots else len(self._ranges)
        key = (_FIRST_SERIAL + self._attempts) * _SLOTS + slot
        self._table[slot] = key, address, address + size
        self._ranges[key] = range(address, address + size)
        return key

    def deregister(self, key: int) -> None:
        if self._ranges.pop(key, None) is None:
            raise OSError(errno.EINVAL, f"key {key:#x} is not registered")
        self._table[key % _SLOTS] = 0
        self._free_slots.append(key % _SLOTS)

    def put(self, rank: int, source: memoryview, address: int, key: int) -> None:
        self._enqueue(rank, self._inner.Put, source, address, key)

    def get(self, rank: int, result: memoryview, address: int, key: int) -> None:
        self._enqueue(rank, self._inner.Get, result, address, key)
        result[:] = _POISON * len(result)

    def fetch_add(self, rank: int, address: int, key: int, value: int) -> int:
        self._check_word(rank, address, key)
        old = np.empty(1, np.int64)
        self._inner.Fetch_and_op(np.array([value], np.int64), old, rank, address)
        self._inner.Flush(rank)
        return int(old[0])

    def compare_swap(self, rank: int, address: int, key: int, expected: int, value: int) -> int:
        self._check_word(rank, address, key)
        words = np.array([[value], [expected], [0]], np.int64)
        self._inner.Compare_and_swap(words[0], words[1], words[2], rank, address)
        self._inner.Flush(rank)
        return int(words[2, 0])

    def flush(self, rank: int) -> None:
        moves = self._queue(rank)
        try:
            ranges = {key: self._range_at(rank, key) for key in {key for *_, key in moves}}
            for _, local, address, key in moves:
                self._check_origin(local)
                _check_target(rank, ranges[key], address, len(local))
        except OSError:
            moves.clear()
            raise
        self._random.shuffle(moves)
        for move, local, address, _ in moves:
            move(local, rank, address)
        self._inner.Flush(rank)
        moves.clear()

    def close(self) -> None:
        self._inner.Unlock_all()
        self._inner.Free()
        del self._table
        if self._ranges or self._queued():
            raise OSError(errno.EBUSY, f"closed with {len(self._ranges)} registrations and {self._queued()} operations")

    def _queue(self, rank: int) -> list[_Move]:
        if rank not in self._pending:
            raise OSError(errno.ENOTCONN, f"rank {rank} is not connected")
        return self._pending[rank]

    def _enqueue(self, rank: int, move: Callable[..., None], local: memoryview, address: int, key: int) -> None:
        queue, size, alignment = self._queue(rank), len(local), self._settings.alignment
        if not 0 < size <= self.max_fragment:
            raise OSError(errno.EMSGSIZE, f"a fragment has {size} bytes, not 1 to {self.max_fragment}")
        if ((origin := self._check_origin(local)) | address | size) % alignment:
            raise OSError(errno.EINVAL, f"{size} bytes at {origin:#x} and {address:#x} are not aligned to {alignment}")
        if self._queued() == self._settings.depth:
            raise BlockingIOError(errno.EAGAIN, f"{self._settings.depth} operations are pending")
        queue.append((move, local, address, key))

    def _queued(self) -> int:
        return sum(map(len, self._pending.values()))

    def _check_origin(self, local: memoryview) -> int:
        """Return the buffer's address."""
        address = MPI.Get_address(local)
        last = address + len(local) - 1
        if not any(address in pages and last in pages for pages in self._ranges.values()):
            raise OSError(errno.EACCES, f"the origin's bytes {address:#x}..{last + 1:#x} are not registered")
        return address

    def _check_word(self, rank: int, address: int, key: int) -> None:
        self._queue(rank)
        if address % 8:
            raise OSError(errno.EINVAL, f"the word at {address:#x} is not aligned to 8")
        _check_target(rank, self._range_at(rank, key), address, 8)

    def _range_at(self, rank: int, key: int) -> range:
        """What the key opens at this moment."""
        entry = np.empty(3, np.int64)
        self._inner.Get(entry, rank, self._tables[rank] + key % _SLOTS * _ENTRY)
        self._inner.Flush(rank)
        live, start, end = entry.tolist()
        if not key or live != key:
            raise OSError(errno.EACCES, f"key {key:#x} is not registered on rank {rank}")
        return range(start, end)


def _check_target(rank: int, pages: range, address: int, size: int) -> None:
    if address < pages.start or address + size > pages.stop:
        registered = f"rank {rank}'s registration {pages.start:#x}..{pages.stop:#x}"
        raise OSError(errno.EACCES, f"bytes {address:#x}..{address + size:#x} lie outside {registered}")
