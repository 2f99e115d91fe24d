"""The IPC handles that this process has open. Each is opened once, and closed with the last region that uses it."""

from __future__ import annotations

import threading
from dataclasses import dataclass

from osc_rdma._memory.device import copies, driver


@dataclass
class Import:
    key: tuple[int, int]  # the exporting process, and its number for the allocation: an address may be used again
    context: int
    base: int
    users: int = 0


_open: dict[tuple[int, int], Import] = {}
_lock = threading.Lock()


def acquire(process: int, allocation: driver.Allocation, context: int) -> Import | None:
    """None if the allocation can't be mapped here."""
    key = process, allocation.number
    with _lock:
        if key not in _open:
            try:
                if not driver.reaches(context, allocation.uuid):
                    return None
                _open[key] = Import(key, context, driver.open_handle(context, allocation.handle))
            except driver.DriverError:
                return None
        _open[key].users += 1
        return _open[key]


def release(imported: Import) -> None:
    """Copies that have begun are complete when this returns."""
    with _lock:
        copies.finish(imported.context)
        imported.users -= 1
        if not imported.users:
            del _open[imported.key]
            driver.close_handle(imported.context, imported.base)
