"""Benchmarks of `osc_rdma.Win` beside the native window. Run `python -m benchmarks --help` from the repository root."""

import mpi4py

mpi4py.rc.thread_level = "single"  # in which native windows are fastest; MPI4PY_RC_THREAD_LEVEL overrides it
