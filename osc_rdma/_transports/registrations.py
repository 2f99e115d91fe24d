"""Counted registrations: ranges that widen to the same one share it."""

from __future__ import annotations

import functools
import mmap
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from osc_rdma._transports.interface import Registration

Range = tuple[int, int]  # an address and a size


def whole_pages(address: int, size: int) -> Range:
    start = address - address % mmap.PAGESIZE
    return start, -(-(address + size - start) // mmap.PAGESIZE) * mmap.PAGESIZE


@dataclass
class _Counted:
    registration: Registration
    references: int = 0


class Registrations:
    """Whoever acquires a registration holds the memory until after releasing it, so none is ever stale."""

    def __init__(
        self,
        register: Callable[[int, int], Registration],
        widen: Callable[[int, int], Range],
        lock: AbstractContextManager[object],
    ) -> None:
        self._register, self._widen, self._lock = register, widen, lock
        self._live: dict[Range, _Counted] = {}

    def __len__(self) -> int:
        return len(self._live)

    def acquire(self, address: int, size: int) -> Registration:
        widened = self._widen(address, size)
        with self._lock:
            if widened not in self._live:
                self._live[widened] = _Counted(self._register(*widened))
            self._live[widened].references += 1
            return Registration(self._live[widened].registration.key, functools.partial(self._release, widened))

    def clear(self) -> None:
        with self._lock:
            while self._live:
                self._live.popitem()[1].registration.release()

    def _release(self, widened: Range) -> None:
        with self._lock:
            self._live[widened].references -= 1
            if not self._live[widened].references:
                self._live.pop(widened).registration.release()
