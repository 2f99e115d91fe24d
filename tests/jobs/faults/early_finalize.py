"""Rank 0 calls Finalize while the thread of osc_rdma that runs callbacks still has work."""

import threading
import time

import numpy as np
from mpi4py import MPI
from support.reporting import report
from support.windows import WORLD

from osc_rdma import direct

context = direct.Context()
exposure = context.expose(np.zeros(1))
descriptors = WORLD.allgather(exposure.descriptor)
if WORLD.rank == 0:
    context.put_async(descriptors[1], np.ones(1), on_done=lambda transfer: time.sleep(0.6))
MPI.Finalize()
report("threads left:", [thread.name for thread in threading.enumerate() if thread.name.startswith("osc_rdma")])
