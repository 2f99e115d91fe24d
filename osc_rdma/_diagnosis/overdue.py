"""The thread that lets operations take effect which `--check` has held back for a second."""

from __future__ import annotations

import contextlib
import functools
import threading

from mpi4py import MPI

from osc_rdma._diagnosis.checker import release_overdue
from osc_rdma._system import shutdown
from osc_rdma._system.package_lock import locked

_PERIOD = 0.25  # seconds


@functools.cache
def start() -> None:
    has_stopped = threading.Event()

    @locked
    def run() -> None:
        while not has_stopped.wait(_PERIOD):
            with contextlib.suppress(MPI.Exception):  # the program's own flush will meet it too
                release_overdue()

    def stop() -> None:
        has_stopped.set()
        thread.join(_PERIOD)

    thread = threading.Thread(target=run, name="osc_rdma check", daemon=True)
    thread.start()
    shutdown.register(stop, at_exit=True)
