"""Have the MPI call a function each time that it polls, as it does all the while that the program waits in it.

The standard has no way to ask for that. Open MPI has one, and MPICH from 4.3 on. Other MPIs call nothing.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable

from mpi4py import MPI

from osc_rdma._system import shutdown

_MPICH_NULL_STREAM = 0x3C000000


def install(address: int, retire: Callable[[], None]) -> None:
    """The C function must not block or call MPI. It returns 0, and after `retire` 1, which MPICH's end waits for."""
    if not MPI.Is_initialized() or shutdown.has_begun:  # the end of a session would come unannounced
        return
    library, hook = ctypes.CDLL(MPI.__file__), ctypes.c_void_p(address)
    shutdown.register(retire, at_exit=True)
    if hasattr(library, "opal_progress_register"):
        library.opal_progress_register(hook)
    elif hasattr(library, "MPIX_Async_start") and MPI._sizeof(MPI.Comm) == 4:  # not through the standard's ABI
        library.MPIX_Async_start(hook, None, _MPICH_NULL_STREAM)
