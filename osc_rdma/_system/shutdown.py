"""Stop the threads that call MPI before it ends. That is after the interpreter, unless the program calls `Finalize`."""

from __future__ import annotations

import atexit
import functools
from collections.abc import Callable

from mpi4py import MPI

from osc_rdma._system.package_lock import locked

_stops: dict[Callable[[], None], bool] = {}
has_begun = False  # from then on, no thread can be counted on


def register(stop: Callable[[], None], *, at_exit: bool) -> None:
    """Not `at_exit`, if `stop` may wait for other ranks: it must not hold up an exit that is about to abort the job."""
    _install()
    _stops[stop] = at_exit


def unregister(stop: Callable[[], None]) -> None:
    _stops.pop(stop, None)


@functools.cache
def _install() -> None:
    atexit.register(_stop, True)
    if MPI.Is_initialized():  # a program that has only sessions has no such communicator
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *details: _stop(False)), True)


@locked
def _stop(is_exit: bool) -> None:
    global has_begun
    has_begun = True
    for stop, at_exit in list(_stops.items()):
        if (at_exit or not is_exit) and not (is_exit and MPI.Is_finalized()):
            unregister(stop)
            stop()
