"""What this process has mapped."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Mapped(NamedTuple):
    start: int
    end: int
    offset: int  # in the file
    path: str  # empty for anonymous memory


def listed() -> Iterator[Mapped]:
    for line in Path("/proc/self/maps").read_bytes().splitlines():  # a path may be in any encoding
        extent, _, offset, _, _, *path = line.split(maxsplit=5)
        start, end = extent.split(b"-")
        yield Mapped(int(start, 16), int(end, 16), int(offset, 16), os.fsdecode(b"".join(path)))


def paths() -> set[str]:
    return {each.path for each in listed()}
