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

from osc_rdma._launcher.spawn_commands import with_launcher
from osc_rdma._system import immutable, roll_call

_NATIVE = {name: getattr(MPI.Intracomm, name) for name in ("Spawn", "Spawn_multiple", "Accept", "Connect")}
_NATIVE_JOIN = MPI.Comm.Join
_WORD = str, bytes, os.PathLike
_BAD_ARGUMENT = TypeError, ValueError, OSError, MPI.Exception

_options: Sequence[str] = ()


def replace(options: Sequence[str]) -> None:
    """`options` are for the children's launcher."""
    global _options
    _options = options
    methods = {"Spawn": _spawn, "Spawn_multiple": _spawn_multiple}
    for name, native in _NATIVE.items():
        method = methods.get(name) or _meeting(native)
        immutable.set_attributes(MPI.Intracomm, {name: functools.wraps(native)(method)})
    immutable.set_attributes(MPI.Comm, {"Join": staticmethod(functools.wraps(_NATIVE_JOIN)(_meeting(_NATIVE_JOIN)))})


def _spawn(
    self: MPI.Intracomm,
    command: Any,
    args: Any = None,
    maxprocs: Any = 1,
    info: Any = MPI.INFO_NULL,
    root: Any = 0,
    errcodes: Any = None,
) -> MPI.Intercomm:
    with contextlib.ExitStack() as copies:
        spawn = _Spawn(copies)
        command, args, info = spawn.prepare(command, args, info)
        return spawn.noted(_NATIVE["Spawn"](self, command, args, maxprocs, info, root, errcodes), self, root)


def _spawn_multiple(
    self: MPI.Intracomm,
    command: Any,
    args: Any = None,
    maxprocs: Any = None,
    info: Any = MPI.INFO_NULL,
    root: Any = 0,
    errcodes: Any = None,
) -> MPI.Intercomm:
    with contextlib.ExitStack() as copies:
        spawn = _Spawn(copies)
        with contextlib.suppress(*_BAD_ARGUMENT):
            if not isinstance(command, _WORD):
                each_args = _for_each(args, len(command), (*_WORD, type(None)))
                rows = zip(command, each_args, _for_each(info, len(command), MPI.Info), strict=True)
                command, args, info = map(list, zip(*(spawn.prepare(*row) for row in rows), strict=True))
        return spawn.noted(_NATIVE["Spawn_multiple"](self, command, args, maxprocs, info, root, errcodes), self, root)


def _meeting(native: Callable[..., MPI.Intercomm]) -> Callable[..., MPI.Intercomm]:
    def meet(*args: Any, **kwargs: Any) -> MPI.Intercomm:
        if others := native(*args, **kwargs):
            roll_call.note_newcomers(others)
        return others

    return meet


def _for_each(given: Any, count: int, single: type | tuple[type, ...]) -> list[Any]:
    return [given] * count if isinstance(given, single) else list(given)


class _Spawn:
    def __init__(self, copies: contextlib.ExitStack) -> None:
        self._copies, self._name, self._has_launcher = copies, os.urandom(8).hex(), False

    def prepare(self, command: Any, args: Any, info: Any) -> tuple[Any, Any, Any]:
        """The three arguments for one command. Only the root's count, so others may pass anything."""
        try:
            if args is not None:
                args = [args] if isinstance(args, _WORD) else list(args)
            words = [os.fsdecode(word) for word in (command, *(args or ()))]
            launched = with_launcher(words, dict(MPI.Info.items(info)), [*_options, f"--spawn={self._name}"])
        except _BAD_ARGUMENT:
            launched = None
        if launched is None:
            return command, args, info
        if launched[0] != words[0] and "path" in info:  # MPICH would look for the script's interpreter there
            info = info.Dup()
            self._copies.callback(info.Free)
            del info["path"]
        self._has_launcher = True
        return launched[0], launched[1:], info

    def noted(self, children: MPI.Intercomm, parents: MPI.Intracomm, root: int) -> MPI.Intercomm:
        if children:
            roll_call.note_newcomers(children)
            roll_call.add_children(children, parents, root, self._name if self._has_launcher else "")
        return children
