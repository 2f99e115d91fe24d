"""Signs that ranks may synchronise in a way that can't be followed. `--check` then assumes that they do.

A step such as writing a file orders all that came before it. After a lasting sign, such as a socket, only accesses that
are unfinished together count as a race.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import re
import signal
import stat
import sys
import sysconfig
import time
from types import FrameType
from typing import Any

from osc_rdma._diagnosis.races import order
from osc_rdma._system.package_lock import locked

PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_STANDARD = re.compile(rf"<frozen |{re.escape(sysconfig.get_path('stdlib'))}/(?!site-packages|dist-packages)")
_PARTS_OF_MPI = re.compile(r"/mpi4py/|/(libmpi|libmca|mca_|libopen-|libompi)[^/]*$")
_TELLING = "os.link os.mkdir os.remove os.rename os.rmdir os.symlink os.truncate os.utime os.chmod os.kill os.system"
_STEPS = {*_TELLING.split(), "subprocess.Popen", "fcntl.flock", "fcntl.lockf"}
_LASTING = {"socket.connect": "a socket", "socket.bind": "a socket", "sqlite3.connect": "a database"}
_EVENTS = {*_STEPS, *_LASTING, "open", "mmap.__new__"}
_BEGAN = time.time() - 60  # less what the clocks of a file server and its clients may differ by

_verdicts: dict[int, str | None] = {}  # by the number of modules that were loaded


def watch() -> None:
    sys.addaudithook(_on_audit)


def _on_audit(event: str, details: tuple[Any, ...]) -> None:
    if event in _EVENTS and _is_the_programs(sys._getframe().f_back):
        _note(event, details)


def _is_the_programs(frame: FrameType | None) -> bool:
    """Not ours, nor an import's."""
    while frame and _STANDARD.match(file := frame.f_code.co_filename):
        if "importlib" in file or "linecache" in file:
            return False
        frame = frame.f_back
    return frame is not None and not frame.f_code.co_filename.startswith(PACKAGE)


@locked
def _note(event: str, details: tuple[Any, ...]) -> None:
    if event == "open":
        _note_open(details[0], details[2])
    elif event == "mmap.__new__":
        if details[0] != -1 and details[2] in (mmap.ACCESS_DEFAULT, mmap.ACCESS_WRITE):
            order.give_up("the program maps a file for writing")
    elif event in _LASTING:
        order.give_up(f"the program uses {_LASTING[event]}")
    else:
        order.note_assumption()
        order.tell(event != "os.kill" or details[1] != signal.SIGCONT)  # a stopped rank would never answer


def _note_open(path: Any, flags: int) -> None:
    if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
        order.note_assumption()
        order.tell()
    with contextlib.suppress(OSError, TypeError, ValueError):
        status = os.stat(path)
        if stat.S_ISFIFO(status.st_mode) and not isinstance(path, int):
            order.give_up("the program uses a named pipe")
        elif status.st_size and status.st_mtime > _BEGAN:  # its writer may have had it open for long
            order.note_assumption()
            order.listen()


def reason() -> str | None:
    """A lasting sign among the code that this process has loaded. Looking takes long, so that waits for a report."""
    if getattr(sys.modules.get("torch.distributed"), "is_initialized", bool)():
        return "the program uses torch.distributed"
    if "shared_zeros" in vars(sys.modules["osc_rdma"]):
        return "the program uses shared_zeros"
    if "zmq" in sys.modules:
        return "the program uses ZeroMQ"
    if len(sys.modules) not in _verdicts:
        _verdicts[len(sys.modules)] = _other_caller_of_mpi()
    return _verdicts[len(sys.modules)]


def _other_caller_of_mpi() -> str | None:
    with open("/proc/self/maps") as maps:
        libraries = {line.split(maxsplit=5)[-1].strip() for line in maps if " r-xp " in line and ".so" in line}
    for path in sorted(libraries):
        with contextlib.suppress(OSError):
            if not _PARTS_OF_MPI.search(path) and hasattr(ctypes.CDLL(path, os.RTLD_NOLOAD), "MPI_Barrier"):
                return f"{os.path.basename(path)} can call MPI itself"
    return None
