"""The methods that `install` replaces in mpi4py's communicators.

Ranks without them can take part. Arguments that aren't understood go to mpi4py unchanged.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

from mpi4py import MPI

from osc_rdma._launcher.replacement import followed_by
from osc_rdma._launcher.spawn_commands import with_launcher
from osc_rdma._system import immutable, roll_call

_NATIVE = {name: getattr(MPI.Intracomm, name) for name in ("Spawn", "Spawn_multiple", "Accept", "Connect")}
_NATIVE_JOIN = MPI.Comm.Join
_WORD = str, bytes, os.PathLike
_BAD_ARGUMENT = TypeError, ValueError, OSError, MPI.Exception
_Method = Callable[..., MPI.Intercomm]
_meeting = functools.partial(followed_by, lambda others: roll_call.note_newcomers(others) if others else None)


def replace(options: Sequence[str]) -> None:
    """`options` are for the children's launcher."""
    for name, native in _NATIVE.items():
        method = _spawning(native, name == "Spawn_multiple", options) if "Spawn" in name else _meeting(native)
        immutable.set_attributes(MPI.Intracomm, {name: method})
    immutable.set_attributes(MPI.Comm, {"Join": staticmethod(_meeting(_NATIVE_JOIN))})


def _spawning(native: _Method, is_multiple: bool, options: Sequence[str]) -> _Method:
    @functools.wraps(native)
    def spawn(
        self: MPI.Intracomm,
        command: Any,
        args: Any = None,
        maxprocs: Any = None if is_multiple else 1,
        info: Any = MPI.INFO_NULL,
        root: Any = 0,
        errcodes: Any = None,
    ) -> MPI.Intercomm:
        name, has_launcher = os.urandom(8).hex(), False

        def prepare(command: Any, args: Any, info: Any) -> tuple[Any, Any, Any]:
            """The three arguments for one command. Only the root's count, so others may pass anything."""
            nonlocal has_launcher
            try:
                if args is not None:
                    args = [args] if isinstance(args, _WORD) else list(args)
                words = [os.fsdecode(word) for word in (command, *(args or ()))]
                launched = with_launcher(words, dict(MPI.Info.items(info)), [*options, f"--spawn={name}"])
            except _BAD_ARGUMENT:
                launched = None
            if launched is None:
                return command, args, info
            if launched[0] != words[0] and "path" in info:  # MPICH would look for the script's interpreter there
                info = info.Dup()
                copies.callback(info.Free)
                del info["path"]
            has_launcher = True
            return launched[0], launched[1:], info

        with contextlib.ExitStack() as copies:
            if not is_multiple:
                command, args, info = prepare(command, args, info)
            elif not isinstance(command, _WORD):
                with contextlib.suppress(*_BAD_ARGUMENT):
                    each_args = _for_each(args, len(command), (*_WORD, type(None)))
                    rows = zip(command, each_args, _for_each(info, len(command), MPI.Info), strict=True)
                    command, args, info = map(list, zip(*(prepare(*row) for row in rows), strict=True))
            children = native(self, command, args, maxprocs, info, root, errcodes)
        if children:
            roll_call.note_newcomers(children)
            roll_call.add_children(children, self, root, name if has_launcher else "")
        return children

    return spawn


def _for_each(given: Any, count: int, single: type | tuple[type, ...]) -> list[Any]:
    return [given] * count if isinstance(given, single) else list(given)
