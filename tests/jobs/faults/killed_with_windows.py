"""Reports the shared and temporary files that windows of every flavor brought into use, then dies."""

import contextlib
import os
import signal
import tempfile

import numpy as np
from support.process import files_in_use
from support.reporting import report
from support.windows import FLAVORS, WORLD, expose, host_comm, keep_progressing

host_comm().Barrier()
before = files_in_use()
with contextlib.ExitStack() as windows:
    for flavor in FLAVORS:
        w = windows.enter_context(expose(flavor, np.zeros(1000)))
        with w.epoch():
            w.win.Accumulate(np.ones(1), w.right, w.at(w.right))
    for path in files_in_use() - before:
        if path.startswith(("/dev/shm/", "/run/", tempfile.gettempdir())) and ".so" not in path:
            report("in use:", path)
    report("dying")
    WORLD.Barrier()
    keep_progressing(0.2)  # launchers drop output that is still in a pipe
    os.kill(os.getpid(), signal.SIGKILL)
