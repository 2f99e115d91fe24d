"""Stop the threads that call MPI before it ends."""

from __future__ import annotations

import atexit
import functools
from collections.abc import Callable

from mpi4py import MPI


@functools.cache
def before_mpi_ends(stop: Callable[[], None]) -> None:
    """Register `stop`, once. It may run twice: MPI ends after the interpreter, unless the program calls `Finalize`."""
    atexit.register(stop)
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *details: stop()), True)
