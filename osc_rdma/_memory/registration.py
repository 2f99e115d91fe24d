"""Counted registrations: ranges that lie in the same pages share one."""

from __future__ import annotations

import mmap
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

Range = tuple[int, int]  # an address and a size


def whole_pages(address: int, size: int) -> Range:
    start = address - address % mmap.PAGESIZE
    return start, -(-(address + size - start) // mmap.PAGESIZE) * mmap.PAGESIZE


@dataclass
class Registration:
    range: Range
    handle: int
    key: int  # what peers must show: the handle, or zero
    references: int = 0


class Registrations:
    """Whoever acquires a registration holds the memory until after releasing it, so none is ever stale."""

    def __init__(
        self,
        register: Callable[[int, int], int],
        deregister: Callable[[int], None],
        widen: Callable[[int, int], Range],
        lock: AbstractContextManager[object],
        keyed: bool = True,
    ) -> None:
        self._register, self._deregister, self._widen = register, deregister, widen
        self._live: dict[Range, Registration] = {}
        self._lock, self._keyed = lock, keyed

    def acquire(self, address: int, size: int) -> Registration:
        widened = self._widen(address, size)
        with self._lock:
            if widened not in self._live:
                handle = self._register(*widened)
                self._live[widened] = Registration(widened, handle, handle if self._keyed else 0)
            self._live[widened].references += 1
            return self._live[widened]

    def release(self, registration: Registration) -> None:
        with self._lock:
            registration.references -= 1
            if not registration.references:
                del self._live[registration.range]
                self._deregister(registration.handle)

    def clear(self) -> None:
        with self._lock:
            while self._live:
                self._deregister(self._live.popitem()[1].handle)
