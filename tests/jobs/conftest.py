"""Tests that start MPI jobs of their own.

Each folder is one subject. It has the tests, `test_job_*.py`, and beside them the programs that they start.
The programs that several subjects start are in `common`.
"""

import pytest
from support.shared_jobs import SharedJobs


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """Runs programs in jobs that the tests of one file share."""
    jobs = SharedJobs(tmp_path_factory)
    yield jobs
    jobs.end()
