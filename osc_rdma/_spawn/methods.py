"""The methods that `install` replaces in `MPI.Intracomm`.

They add no communication, so ranks without them can take part. Arguments that aren't understood go to mpi4py unchanged.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any

from mpi4py import MPI

from osc_rdma._spawn.commands import Child, plan
from osc_rdma._system import immutable, native_peers

_NATIVE = {name: getattr(MPI.Intracomm, name) for name in ("Spawn", "Spawn_multiple", "Accept", "Connect")}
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
        child, command, args, info = _prepare(command, args, info, copies)
        children: MPI.Intercomm = _NATIVE["Spawn"](self, command, args, maxprocs, info, root, errcodes)
    _note(children, [child], [children.remote_size] if children else [])
    return children


def _spawn_multiple(
    self: MPI.Intracomm,
    command: Any,
    args: Any = None,
    maxprocs: Any = None,
    info: Any = MPI.INFO_NULL,
    root: Any = 0,
    errcodes: Any = None,
) -> MPI.Intercomm:
    plans: Sequence[Child] = ()
    counts: list[int] = []
    with contextlib.ExitStack() as copies:
        with contextlib.suppress(*_BAD_ARGUMENT):
            count = len(command)
            maxprocs = _for_each(1 if maxprocs is None else maxprocs, count, int)
            args = [None] * count if args is None else _for_each(args, count, _WORD)
            info = _for_each(info, count, MPI.Info)
            counts = list(map(operator.index, maxprocs))
            rows = zip(command, args, info, strict=True)
            plans, *columns = zip(*(_prepare(*row, copies) for row in rows), strict=True)
            if not isinstance(command, _WORD):
                command, args, info = map(list, columns)
        children: MPI.Intercomm = _NATIVE["Spawn_multiple"](self, command, args, maxprocs, info, root, errcodes)
    _note(children, plans, counts)
    return children


def _meeting(native: Callable[..., MPI.Intercomm]) -> Callable[..., MPI.Intercomm]:
    def meet(*args: Any, **kwargs: Any) -> MPI.Intercomm:
        others = native(*args, **kwargs)
        _note(others, [], [])
        return others

    return meet


def _for_each(given: Any, count: int, single: type | tuple[type, ...]) -> list[Any]:
    return [given] * count if isinstance(given, single) else list(given)


def _prepare(command: Any, args: Any, info: Any, copies: contextlib.ExitStack) -> tuple[Child, Any, Any, Any]:
    """The plan for one command, and the three arguments for it. Only the root's count, so others may pass anything."""
    try:
        if args is not None:
            args = [args] if isinstance(args, _WORD) else list(args)
        words = [os.fsdecode(word) for word in (command, *(args or ()))]
        child = plan(words, dict(MPI.Info.items(info)), _options)
    except _BAD_ARGUMENT:
        return Child(), command, args, info
    if child.words is None:
        return child, command, args, info
    if child.words[0] != words[0] and "path" in info:  # MPICH would look for the script's interpreter there
        info = info.Dup()
        copies.callback(info.Free)
        del info["path"]
    return child, child.words[0], child.words[1:], info


def _note(others: MPI.Intercomm, plans: Sequence[Child], counts: Sequence[int]) -> None:
    """Remember which of the new processes make native windows. `counts` says how many each plan has started."""
    if not others:
        return
    group = others.Get_remote_group()
    try:
        native_peers.forget(group)
        if sum(counts) == group.size:  # with the key `soft`, there may be fewer
            for child, count, end in zip(plans, counts, itertools.accumulate(counts), strict=False):
                if child.why_native and count:
                    native_peers.remember(group.Incl(range(end - count, end)), child.why_native)
    finally:
        group.Free()
