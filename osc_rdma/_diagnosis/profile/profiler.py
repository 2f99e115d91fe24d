"""`--profile`: time the public calls, and at the end of the job bring all ranks' figures to rank 0."""

from __future__ import annotations

import atexit
import functools
import inspect
from collections.abc import Iterable
from typing import Any

from mpi4py import MPI

from osc_rdma._diagnosis import output
from osc_rdma._diagnosis.profile import summary, timing, trace
from osc_rdma._diagnosis.races.exit_status import fail_at_exit
from osc_rdma._system import defaults, immutable
from osc_rdma._system.package_lock import locked
from osc_rdma._team.team import private_copy

_SPECIAL = {"__getitem__": "[]", "__getitems__": "[]", "__setitem__": "[] =", "__init__": ""}
_WAITS = {f"Win.{name}" for name in ("Lock", "Unlock", "Flush", "Flush_local", "Flush_all", "Flush_local_all")}


@functools.cache
def begin(classes: Iterable[type]) -> None:
    for cls in classes:
        _time_methods(cls)
    for name in ("Waitall", "waitall"):
        immutable.set_attributes(MPI.Request, {name: _timed(vars(MPI.Request)[name], f"Request.{name}")})
    native_finalize = MPI.Finalize

    @functools.wraps(native_finalize)
    def finalize() -> None:
        _finish()
        native_finalize()

    vars(MPI).update(Finalize=finalize)
    atexit.register(_finish)


def _time_methods(cls: type) -> None:
    """Those that it has from this package, and not from mpi4py."""
    members = {
        name: member
        for base in reversed(cls.__mro__)
        if base.__module__.startswith("osc_rdma")
        for name, member in vars(base).items()
        if (name in _SPECIAL or not name.startswith("_")) and inspect.isroutine(member)
    }
    timed = {name: _timed(member, cls.__name__ + _SPECIAL.get(name, f".{name}")) for name, member in members.items()}
    try:
        for name, member in timed.items():
            setattr(cls, name, member)
    except TypeError:  # a compiled class
        immutable.set_attributes(cls, timed)


def _timed(member: Any, title: str) -> Any:
    if isinstance(member, classmethod):
        return classmethod(timing.timed(member.__func__, title))
    return timing.timed(member, title, functools.partial(_note_wait, title != "Win.Lock") if title in _WAITS else None)


def _note_wait(is_flush: bool, /, win: Any, rank: Any = None, *args: Any, **kwargs: Any) -> None:
    """The core tells of no lock. Nor of a flush on mapped memory, where it has none to do."""
    if win._core is not None:
        timing.note_wait(win._core.domain, rank, is_flush)


@locked
def _finish() -> None:
    """Collective, once. A rank that has failed skips it, since it is about to abort the job."""
    path, defaults.profile = defaults.profile, None
    if path is None or not MPI.Is_initialized() or MPI.Is_finalized():
        return
    comm = private_copy(MPI.COMM_WORLD)
    total = comm.reduce(summary.of_this_rank(), summary.joined)
    if total is not None:
        output.say(f"profile of {comm.size} rank{'s' * (comm.size > 1)}", *summary.table(total))
    try:
        if path:
            trace.write(path, comm)
    except OSError as error:
        output.say(f"cannot write the trace to {output.plain(path)}: {error.strerror}")
        fail_at_exit()
    finally:
        comm.Free()
