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
    before_finalize(stop)


@functools.cache
def before_finalize(stop: Callable[[], None]) -> None:
    """For a `stop` that may wait for other ranks, and so must not hold up an exit that is about to abort the job."""
    if MPI.Is_initialized():  # a program that has only sessions has no such communicator
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *details: stop()), True)
