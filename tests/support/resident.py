"""The ranks of a shared job: they run one program after another, as `support.shared_jobs` orders them.

The argument is a folder with a FIFO for each rank. A line there is a command line, in JSON. Its end ends the job.
"""

import gc
import json
import os
import runpy
import sys

from mpi4py import MPI

from support.reporting import READY, report

os.dup2(1, 2)  # launchers keep the order only within a stream, and all output must come before READY
with open(os.path.join(sys.argv[1], str(MPI.COMM_WORLD.rank))) as orders:
    for order in orders:
        sys.argv[:] = json.loads(order)
        sys.path[0] = os.path.dirname(sys.argv[0])
        runpy.run_path(sys.argv[0], run_name="__main__")
        gc.collect()
        MPI.COMM_WORLD.Barrier()  # a rank that waits for its next order gives MPI no progress
        sys.stdout.flush()
        report(READY)
