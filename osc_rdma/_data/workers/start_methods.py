"""Keep the processes that `multiprocessing` spawns out of the MPI job.

Such a child imports the program's main module again, and with it `mpi4py.MPI`. It has inherited the launcher's
variables, so it would initialise MPI as a second copy of its parent's rank, and end the job. That import comes before
any of the child's arguments are unpickled, so only its environment can prevent it.
"""

from __future__ import annotations

import functools
import multiprocessing.util
import os
import threading
from typing import Any

_VARIABLE = "MPI4PY_RC_INITIALIZE"
_lock = threading.Lock()


@functools.cache
def spare_children_mpi() -> None:
    """The variable is set only while a child starts: processes that the program starts in other ways may want MPI."""
    start = multiprocessing.util.spawnv_passfds

    @functools.wraps(start)
    def start_without_mpi(*arguments: Any) -> int:
        with _lock:
            os.putenv(_VARIABLE, "false")
            try:
                return start(*arguments)
            finally:
                if _VARIABLE in os.environ:
                    os.putenv(_VARIABLE, os.environ[_VARIABLE])
                else:
                    os.unsetenv(_VARIABLE)

    multiprocessing.util.spawnv_passfds = start_without_mpi  # type: ignore[assignment]
