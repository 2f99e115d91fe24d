"""How the programs in `jobs` speak to the test that started them."""

import os
import time

FINISHED = "all ranks finished"
READY = "a rank is ready for another program"  # in a shared job


def report(label, text=""):
    """Print one line in one write, so that the ranks' lines don't mix."""
    os.write(1, f"{label} {text}\n".encode())


def finish():
    """Collective: the last line of a program."""
    from mpi4py import MPI

    MPI.COMM_WORLD.Barrier()
    report(FINISHED)


def abort():
    """End a job that has lost a rank, and so can't finish."""
    from mpi4py import MPI

    time.sleep(0.3)  # launchers drop output that is still in a pipe at the abort
    MPI.COMM_WORLD.Abort(3)
