"""Runs the same work in several threads at once."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from mpi4py import MPI

needs_threads = pytest.mark.skipif(MPI.Query_thread() < MPI.THREAD_MULTIPLE, reason="this MPI does not support threads")


def in_threads(count, work):
    """The results of `work(thread)`, for each thread's number."""
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, range(count)))
