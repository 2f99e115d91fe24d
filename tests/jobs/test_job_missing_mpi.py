"""Without an MPI, each way in says what to install."""

import sys

import pytest
from support.launch import INFO, LAUNCHER, run


@pytest.mark.parametrize(
    "arguments", [("-c", "from osc_rdma import Win"), (*LAUNCHER, "-c", "import mpi4py.MPI"), INFO]
)
def test_a_missing_mpi_says_what_to_install(arguments):
    outcome = run([sys.executable, *arguments], MPI4PY_LIBMPI="libabsent.so")
    assert outcome.status == 1
    assert "pip install mpich" in outcome.output
