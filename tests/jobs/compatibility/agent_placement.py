"""Reports the agent's niceness and processors, after OpenMP has bound the main thread."""

import ctypes
import os
import sys
import time

given = os.sched_getaffinity(0)
try:
    ctypes.CDLL("libgomp.so.1")
except OSError:
    print("unavailable: there is no OpenMP runtime")
    sys.exit()

import numpy as np  # noqa: E402
from support.process import thread_names  # noqa: E402
from support.reporting import finish  # noqa: E402
from support.windows import expose  # noqa: E402

assert len(os.sched_getaffinity(0)) == 1
with expose("create", np.zeros(1)):
    time.sleep(0.1)  # the agent places itself
    threads = {name: thread for thread, name in thread_names().items()}
    assert os.sched_getaffinity(threads["osc_rdma agent"]) == given
    assert os.getpriority(os.PRIO_PROCESS, threads["osc_rdma agent"]) == os.getpriority(os.PRIO_PROCESS, 0)
finish()
