"""What a program's file says about it, without running it."""

from __future__ import annotations

import mmap
import os
import struct

_ELF = b"\x7fELF\x02\x01"  # 64 bits, little-endian
_SECTIONS = struct.Struct("<40xQ10xHH")  # of the file's header: where they are, the size of each, and their number
_SECTION = struct.Struct("<4xI16xQQI")  # type, offset, size, and the section that it refers to
_SYMBOL = struct.Struct("<I2xH16x")  # where its name is, and the section that defines it
_DYNAMIC_SYMBOLS = 11
_LONGEST_SHEBANG = 256


def find(command: str, folders: list[str], cwd: str) -> str | None:
    """The executable file that `command` names for a process in `cwd`."""
    for folder in [""] if os.sep in command else folders:
        path = os.path.join(cwd, folder, command)
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return path
    return None


def shebang(path: str) -> list[str]:
    """The words that Linux puts before a script's path: an interpreter and at most one argument. Empty if no script."""
    try:
        with open(path, "rb") as file:
            line = file.readline(_LONGEST_SHEBANG)
    except OSError:
        return []
    return os.fsdecode(line[2:]).strip(" \t\n").split(maxsplit=1) if line.startswith(b"#!") else []


def imported_symbols(path: str) -> set[str]:
    """What a compiled program itself takes from libraries. Empty for any other file."""
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as image:
            return _imported_symbols(image) if image[: len(_ELF)] == _ELF else set()
    except (OSError, ValueError, IndexError, OverflowError, struct.error):
        return set()


def _imported_symbols(image: mmap.mmap) -> set[str]:
    first, step, count = _SECTIONS.unpack_from(image)
    sections = [_SECTION.unpack_from(image, first + index * step) for index in range(count)]
    symbols = set()
    for kind, offset, size, link in sections:
        if kind == _DYNAMIC_SYMBOLS:
            names = sections[link][1]
            for name, section in _SYMBOL.iter_unpack(image[offset : offset + size]):
                if not section:
                    symbols.add(os.fsdecode(image[names + name : image.find(b"\0", names + name)]))
    return symbols
