"""How much more memory this process can take. Past that the kernel kills a process; it does not refuse."""

from __future__ import annotations

import contextlib
from pathlib import Path

from osc_rdma._memory.heap import Allocation

LARGE = 16 << 20  # bytes, from which it is worth looking
_CGROUP_FILES = (  # the limit, the usage, and the statistic that counts cached files, in versions 2 and 1
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def require(size: int) -> None:
    with contextlib.suppress(OSError):  # no descriptor to look with
        if size > (room := _available()):
            raise MemoryError(f"{size} bytes are asked for on this host, and {room} are available")


def reserved(size: int, alignment: int = 64) -> Allocation:
    """Zeroed shareable memory that has its pages, or else a MemoryError."""
    if size >= LARGE:
        require(size)
    return Allocation(size, alignment).reserve()


def _available() -> int:
    system = _fields(Path("/proc/meminfo"))
    room = 1024 * (system["MemAvailable:"] + system["SwapFree:"])
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    for controller, limit, usage, cached in _CGROUP_FILES:
        group = Path(groups.get(controller, "/").lstrip("/"))
        for each in (group, *group.parents):
            folder = Path("/sys/fs/cgroup", controller, each)
            with contextlib.suppress(OSError, ValueError, KeyError):  # no such group, or no limit
                free = int((folder / limit).read_text()) - int((folder / usage).read_text())
                room = min(room, free + _fields(folder / "memory.stat")[cached])
    return room


def _fields(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
