"""Numba is loaded only by the program, and its cache serves a later process."""

import pytest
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
def add(array, wins, op):
    win = wins[0]
    win.Lock(0)
    win.Accumulate(np.ones(1), 0, 0, op)
    win.Accumulate(np.full(1, 3.0), 0, op=MPI.PROD)
    win.Unlock(0)
    return array.fetch_op(1, 2.0) + array[1]

print("found:", add(array, (win,), MPI.SUM), np.frombuffer(win)[0], len(add.stats.cache_hits))
"""


def test_a_cached_function_runs_in_a_later_process(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    for hits in (0, 1):
        assert run_python(1, tmp_path / "program.py").reports("found:") == [f"2.0 3.0 {hits}"]


THREADS = """
import numba
import osc_rdma

@numba.njit(cache=True, parallel=True)
def fill(array, count):
    for turn in numba.prange(count):
        array[turn] = 1
    array[0] = 2

array = osc_rdma.GlobalArray(7, int)
try:
    fill(array, 8)
except IndexError:
    print("found:", array[:].sum(), numba.threading_layer(), len(fill.stats.cache_hits))
"""


@pytest.mark.parametrize("layer", ["workqueue", "omp", "tbb"])
def test_the_last_threads_error_is_raised_on_each_threading_layer_and_from_the_cache(tmp_path, layer):
    pytest.importorskip(f"numba.np.ufunc.{layer if layer == 'workqueue' else layer + 'pool'}", exc_type=ImportError)
    (tmp_path / "program.py").write_text(THREADS)
    for hits in (0, 1):
        outcome = run_python(1, tmp_path / "program.py", NUMBA_THREADING_LAYER=layer, NUMBA_NUM_THREADS="4")
        assert outcome.reports("found:") == [f"7 {layer} {hits}"]


INTERRUPTED = """
import signal
import numba
import osc_rdma

@numba.njit
def poll(array, turns):
    for _ in range(turns):
        array[0]

@numba.njit
def poll_in_try(array, turns):
    try:
        poll(array, turns)
    except Exception:
        pass

array = osc_rdma.GlobalArray(1)
signal.signal(signal.SIGALRM, signal.default_int_handler)
for function in (poll, poll_in_try):
    function(array, 0)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        function(array, 1 << 62)
    except KeyboardInterrupt:
        print("interrupted:", function.__name__)
"""


def test_ctrl_c_is_raised_once_and_no_try_suppresses_it():
    assert run_python(1, "-c", INTERRUPTED).reports("interrupted:") == ["poll", "poll_in_try"]
