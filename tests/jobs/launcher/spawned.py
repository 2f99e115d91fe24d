"""A child that tells its parent how it was started. With the argument `window`, it makes one with the parent."""

import importlib
import sys

import numpy as np
from mpi4py import MPI


def exchange(both):
    """Return whether the window was osc_rdma's."""
    inbox, mine = np.zeros(1), np.array([both.rank + 1.0])
    win = MPI.Win.Create(inbox, 8, comm=both)
    win.Fence()
    win.Put(mine, (both.rank + 1) % both.size)
    win.Fence()
    is_ours = getattr(win, "_core", None) is not None
    win.Free()
    assert inbox[0] == (both.rank - 1) % both.size + 1
    return is_ours


def describe():
    multiarray = importlib.import_module("numpy.core.multiarray" if np.__version__ < "2" else "numpy._core.multiarray")
    return {
        "class": MPI.Win.__module__.partition(".")[0],
        "shares": multiarray.get_handler_name() != "default_allocator",
        "arguments": sys.argv[1:],
        "first folder": sys.path[0],
        "flags": tuple(sys.flags),
    }


if __name__ == "__main__":
    parent = MPI.Comm.Get_parent()
    parent.gather(describe(), 0)
    both = parent.Merge(True)
    if "window" in sys.argv:
        exchange(both)
    both.Free()
    parent.Disconnect()
