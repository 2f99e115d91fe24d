"""The IPC handles that this process has open. Each is opened once, and closed with the last region that uses it."""

from __future__ import annotations

import functools
import threading
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from osc_rdma._memory.device import copies, driver

_Key = tuple[int, int]  # the exporting process, and its number for the allocation: an address may be used again


class Mapping(NamedTuple):
    context: int
    shift: int = 0  # from the exporter's addresses to those here
    release: Callable[[], None] = lambda: None  # copies that have begun are complete when it returns


_open: dict[_Key, Mapping] = {}
_users: Counter[_Key] = Counter()
_lock = threading.Lock()


def acquire(process: int, allocation: driver.Allocation, context: int) -> Mapping | None:
    """None if the allocation can't be mapped here."""
    key = process, allocation.number
    with _lock:
        if key not in _open:
            try:
                if not driver.reaches(context, allocation.uuid):
                    return None
                base = driver.open_handle(context, allocation.handle)
            except driver.DriverError:
                return None
            _open[key] = Mapping(context, base - allocation.base, functools.partial(_release, key, context, base))
        _users[key] += 1
        return _open[key]


def _release(key: _Key, context: int, base: int) -> None:
    with _lock:
        copies.finish(context)
        _users[key] -= 1
        if not _users[key]:
            del _open[key], _users[key]
            driver.close_handle(context, base)
