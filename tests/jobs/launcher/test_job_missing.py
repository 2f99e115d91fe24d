"""Without an MPI or a build, each way in says what to install."""

import shutil
import sys

import pytest
from support.launch import INFO, LAUNCHER, TESTS, run


@pytest.mark.parametrize(
    "arguments", [("-c", "from osc_rdma import Win"), (*LAUNCHER, "-c", "import mpi4py.MPI"), INFO]
)
def test_a_missing_mpi_says_what_to_install(arguments):
    outcome = run([sys.executable, *arguments], MPI4PY_LIBMPI="libabsent.so")
    assert outcome.status == 1
    assert "pip install mpich" in outcome.output


def test_an_unbuilt_clone_says_so(tmp_path):
    shutil.copytree(TESTS.parent / "osc_rdma", tmp_path / "osc_rdma", ignore=shutil.ignore_patterns("*.so"))
    outcome = run([sys.executable, "-S", "-c", "import osc_rdma"], PYTHONPATH=str(tmp_path))
    assert outcome.status == 1
    assert f"the osc_rdma in {tmp_path} has not been built" in outcome.output
