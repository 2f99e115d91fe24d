"""The limits that a batch system or a container sets on this process, and their names for error messages."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class MemoryLimit(NamedTuple):
    """Past such a limit the kernel kills a process; it does not refuse."""

    name: str
    total: int
    available: int  # with the cached files that the kernel would drop


_CGROUP_FILES = {  # by controller, in versions 2 and 1: the limit, the usage, and the prefix of statistics
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
_RESOURCES = {
    errno.ENOMEM: (resource.RLIMIT_AS, "address space (ulimit -v, RLIMIT_AS) is {} bytes"),
    errno.EFBIG: (resource.RLIMIT_FSIZE, "file size (ulimit -f, RLIMIT_FSIZE) is {} bytes"),
    errno.EMFILE: (resource.RLIMIT_NOFILE, "open files (ulimit -n, RLIMIT_NOFILE) is {}"),
    errno.EAGAIN: (resource.RLIMIT_NPROC, "processes and threads (ulimit -u, RLIMIT_NPROC) is {}"),
}
_ROOT = Path("/")
PHYSICAL = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")


def refusal(number: int, what: str) -> OSError:
    """The error for a system call that could not do `what`."""
    return OSError(number, f"cannot {what}: {os.strerror(number)}")


def cause(number: int | None) -> str:
    """A clause to append to a message, which names the limit behind this error number; or nothing."""
    if number not in _RESOURCES:
        return ""
    kind, text = _RESOURCES[number]
    limit = resource.getrlimit(kind)[0]
    return "" if limit == resource.RLIM_INFINITY else f"; the limit on {text.format(limit)}"


def has_address_space(size: int) -> bool:
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit == resource.RLIM_INFINITY:
        return True
    return int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + size <= limit


def of_host() -> MemoryLimit:
    fields = _fields(Path("/proc/meminfo"))
    total, available = fields["MemTotal:"] + fields["SwapTotal:"], fields["MemAvailable:"] + fields["SwapFree:"]
    return MemoryLimit("the host's memory", 1024 * total, 1024 * available)


def of_cgroups() -> Iterator[MemoryLimit]:
    """The limits of this process's cgroup, and of those above it."""
    for file, limit, usage, prefix in _limited_cgroups():
        statistics = _fields(file.with_name("memory.stat"))
        cached = statistics.get(f"{prefix}active_file", 0) + statistics.get(f"{prefix}inactive_file", 0)
        yield MemoryLimit(f"the cgroup's limit {file}", limit, limit - int(usage.read_text()) + cached)


def terms() -> Iterator[list[tuple[bytes, bytes, int]]]:
    """What is available under each limit, as a sum: each term is the number after a label in a file, and a factor."""
    yield [(b"/proc/meminfo", label, 1024) for label in (b"MemAvailable:", b"SwapFree:")]
    with contextlib.suppress(FileNotFoundError):  # a kernel without cgroups
        for file, _, usage, prefix in _limited_cgroups():
            cached = [f"\n{prefix}{kind}_file ".encode() for kind in ("active", "inactive")]
            statistics = bytes(file.with_name("memory.stat"))
            yield [(bytes(file), b"", 1), (bytes(usage), b"", -1), *((statistics, label, 1) for label in cached)]


@functools.cache
def tightest() -> tuple[int, int]:
    """The most memory that this process may ever have; and a number for the cgroup that says so, or 0."""
    with contextlib.suppress(OSError, ValueError):  # no descriptor to look with, or no limit
        return min((limit, file.parent.stat().st_ino) for file, limit, _, _ in _limited_cgroups())
    return PHYSICAL, 0


def _limited_cgroups() -> Iterator[tuple[Path, int, Path, str]]:
    groups = _own_cgroups()
    for controller, (name, usage, prefix) in _CGROUP_FILES.items():
        group = Path(groups.get(controller, "/").lstrip("/"))
        for each in (group, *group.parents):
            folder = Path(_ROOT, "sys/fs/cgroup", controller, each)
            try:
                limit = int((folder / name).read_text())
            except (FileNotFoundError, NotADirectoryError, PermissionError, ValueError):  # no such group, or no limit
                continue
            if limit < PHYSICAL:
                yield folder / name, limit, folder / usage, prefix


def _own_cgroups() -> dict[str, str]:
    """By controller. In version 1 several may share a hierarchy; version 2 has one, and names none."""
    lines = os.fsdecode((_ROOT / "proc/self/cgroup").read_bytes()).splitlines()
    entries = (line.split(":", 2) for line in lines)
    return {controller: group for _, controllers, group in entries for controller in controllers.split(",")}


def _fields(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
