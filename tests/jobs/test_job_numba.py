"""Numba is loaded only by the program, and its cache serves a later process."""

from support.launch import run_python

PROGRAM = """
import sys
import numpy as np
from mpi4py import MPI
import osc_rdma

array, win = osc_rdma.GlobalArray(2), osc_rdma.Win.Allocate(8)
assert not hasattr(array, "_numba_type_") and "numba" not in sys.modules
import numba

@numba.njit(cache=True, nogil=True)
def add(array, win, op):
    win.Lock(0)
    win.Accumulate(np.ones(1), 0, 0, op)
    win.Accumulate(np.full(1, 3.0), 0, op=MPI.PROD)
    win.Unlock(0)
    return array.fetch_op(1, 2.0) + array[1]

print("found:", add(array, win, MPI.SUM), np.frombuffer(win)[0], len(add.stats.cache_hits))
"""


def test_a_cached_function_runs_in_a_later_process(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    for hits in (0, 1):
        assert run_python(1, tmp_path / "program.py").reports("found:") == [f"2.0 3.0 {hits}"]
