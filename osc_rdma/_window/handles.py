"""Handles, attributes and error handlers need a native window. Each of ours gets an empty one when it first asks."""

from __future__ import annotations

import threading

from mpi4py import MPI

from osc_rdma._transports.mpi import NativeWin
from osc_rdma._window.epochs import Window

_windows: dict[int, Window] = {}  # by the handle of their stand-in
_lock = threading.Lock()


def stand_in(window: Window) -> MPI.Win:
    with _lock:
        if window.state.stand_in is None:
            window.state.stand_in = NativeWin.Allocate(0, comm=MPI.COMM_SELF)
            _windows[window.state.stand_in.handle] = window
        return window.state.stand_in


def window_of(native: MPI.Win) -> Window | None:
    return _windows.get(NativeWin(native).handle)


def free_stand_in(window: Window) -> None:
    """This runs the callbacks that delete the window's attributes."""
    native = window.state.stand_in
    if native is not None:
        handle = native.handle
        native.Free()
        del _windows[handle]
