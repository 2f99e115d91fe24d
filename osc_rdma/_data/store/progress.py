"""A line of progress, where somebody is watching."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

_LAUNCHERS = "mpiexec", "mpirun", "prterun", "orterun"
_PAUSE = 0.2  # seconds between two updates


def shown(numbers: range, title: str) -> Iterator[int]:
    """The numbers. How many of them are done stands on the terminal, if standard error leads to one."""
    if not (numbers and _has_terminal()):
        yield from numbers
        return
    began = due = time.monotonic()

    def show(done: int, end: str = "") -> None:
        line = f"\r{title}: {100 * done // len(numbers)}% in {time.monotonic() - began:.0f} s{end}"
        with contextlib.suppress(OSError):
            os.write(2, line.encode())

    done = 0
    try:
        for number in numbers:
            if time.monotonic() >= due:
                show(done)
                due = time.monotonic() + _PAUSE
            yield number
            done += 1
    finally:
        show(done, "\n")


def _has_terminal() -> bool:
    """A launcher gives its ranks pipes, so there its own standard error counts."""
    pid = os.getppid()
    with contextlib.suppress(OSError):
        while pid > 1 and not os.isatty(2) and not Path("/proc/self/fd/2").is_file():
            name, _, fields = Path(f"/proc/{pid}/stat").read_bytes().partition(b"(")[2].rpartition(b")")
            if os.fsdecode(name).startswith(_LAUNCHERS):
                return os.readlink(f"/proc/{pid}/fd/2").startswith(("/dev/pts/", "/dev/tty"))
            pid = int(fields.split()[1])
    return os.isatty(2)
