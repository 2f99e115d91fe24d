"""Handles, attributes and error handlers need a native window. Each of ours gets a stand-in when it first asks.

C or Fortran code may be given its handle, so it is made such that the MPI refuses to query or access it.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import warnings

from mpi4py import MPI

from osc_rdma._system.native import NativeWin
from osc_rdma._window.epochs import Epochs
from osc_rdma._window.hints import NATIVE

_windows: dict[int, Epochs] = {}  # by the handle of their stand-in
_lock = threading.Lock()


def stand_in(window: Epochs) -> MPI.Win:
    with _lock:
        if window.stand_in is None:
            window.stand_in = _unusable_window(window.domain.team.comm)
            _windows[window.stand_in.handle] = window
        return window.stand_in


def _unusable_window(comm: MPI.Intracomm) -> MPI.Win:
    with contextlib.ExitStack() as cleanup:
        alone = _alone(comm)
        cleanup.callback(alone.Free)
        info = MPI.Info.Create({"no_locks": "true"})  # Open MPI would grant a lock in spite of the epochs below
        cleanup.callback(info.Free)
        try:
            native = NativeWin.Create_dynamic(info, alone)  # the one flavor that no MPI lets `Shared_query` ask
        except MPI.Exception:  # some of Open MPI's components can only allocate a window of one process
            native = NativeWin.Allocate(0, 1, info, alone)
    # While these epochs are open no other can be, and they cover no target.
    native.Post(MPI.GROUP_EMPTY)
    native.Start(MPI.GROUP_EMPTY)
    return native


def _alone(comm: MPI.Intracomm) -> MPI.Intracomm:
    """A communicator of this process, made without the others. A program that uses only sessions has no COMM_SELF."""
    everyone = comm.Get_group()
    own = everyone.Incl([comm.rank])
    try:
        alone = MPI.Intracomm(comm.Create_group(own))
    finally:
        own.Free()
        everyone.Free()
    alone.Set_errhandler(MPI.ERRORS_RETURN)
    return alone


def warn_of_handle(stacklevel: int) -> None:
    """`stacklevel` counts from the caller."""
    warnings.warn(
        "an osc_rdma window is not a window of the MPI library, so MPI calls from C or Fortran fail on its handle; "
        f"to keep this one window native, create it on all ranks with the Info key {NATIVE}=true",
        RuntimeWarning,
        stacklevel + 1,
    )


def call_errhandler(owner: MPI.Win | MPI.Comm, error: MPI.Exception) -> None:
    """A handler that ends the job knows only the error's class, so the cause is printed first."""
    handler = owner.Get_errhandler()
    is_fatal = handler in (MPI.ERRORS_ARE_FATAL, MPI.ERRORS_ABORT)
    returns = handler == MPI.ERRORS_RETURN
    handler.Free()
    if is_fatal:
        print(f"osc_rdma: {error}", file=sys.stderr, flush=True)
    if not returns:
        owner.Call_errhandler(error.Get_error_code())


def window_of(native: MPI.Win) -> Epochs | None:
    return _windows.get(NativeWin(native).handle)


def free_stand_in(window: Epochs) -> None:
    """This runs the callbacks that delete the window's attributes."""
    native = window.stand_in
    if native is not None:
        handle = native.handle
        for close_epoch in (native.Complete, native.Wait):
            with contextlib.suppress(MPI.Exception):  # closed by C code, or before a callback failed an earlier `Free`
                close_epoch()
        native.Free()
        del _windows[handle]
