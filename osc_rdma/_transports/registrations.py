"""Counted registrations: those who ask for the same range share one."""

from __future__ import annotations

import functools
import mmap
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager

from osc_rdma._transports.interface import Registration

Range = tuple[int, int]  # an address and a size


def whole_pages(address: int, size: int) -> Range:
    start = address - address % mmap.PAGESIZE
    return start, -(-(address + size - start) // mmap.PAGESIZE) * mmap.PAGESIZE


class Registrations:
    """Whoever acquires a registration holds the memory until after releasing it, so none is ever stale."""

    def __init__(self, register: Callable[[int, int], Registration], lock: AbstractContextManager[object]) -> None:
        self._register, self._lock = register, lock
        self.live: dict[Range, Registration] = {}
        self._references: Counter[Range] = Counter()

    def acquire(self, extent: Range) -> Registration:
        with self._lock:
            if extent not in self.live:
                self.live[extent] = self._register(*extent)
            self._references[extent] += 1
            return Registration(self.live[extent].key, functools.partial(self._release, extent))

    def clear(self) -> None:
        with self._lock:
            while self.live:
                self.live.popitem()[1].release()

    def _release(self, extent: Range) -> None:
        with self._lock:
            self._references[extent] -= 1
            if not self._references[extent]:
                del self._references[extent]
                self.live.pop(extent).release()
