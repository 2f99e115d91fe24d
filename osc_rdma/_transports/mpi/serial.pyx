"""A native window on which one thread at a time begins an operation. Flushes, which wait for a target, overlap freely.

MPICH and its descendants search a window's table of targets without a lock, and crash if another thread's first
operation on some target is adding to it. This is compiled so that no signal handler runs between a call and its caller.
"""

import threading

cimport cython

from osc_rdma._system import native


def _in_turn(operation):
    @cython.binding(True)
    def begin(window, *arguments):
        with window.turn:
            return operation(window, *arguments)

    return begin


def _new(kind, *arguments):
    window = native.NativeWin.__new__(kind, *arguments)
    window.turn = threading.RLock()
    return window


_methods = {name: _in_turn(getattr(native.NativeWin, name)) for name in native.OPERATIONS}
SerialWin = type("SerialWin", (native.NativeWin,), {"__new__": _new, **_methods})
