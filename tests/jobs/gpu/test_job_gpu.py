"""Runs tests/gpu on the stand-in driver, in each situation that picks another route, and on a real driver if any."""

import os
import subprocess
import sys

import pytest
from support.launch import PYTEST, TESTS, assert_finished, assert_passed, run, run_program, run_python

SUITE = (*PYTEST, TESTS / "gpu")
# What ranks 0 and 1 see, the transports, and whether IPC is to be used.
SITUATIONS = {
    "one device": ("A", "A", "", True),
    "the same device under other ordinals": ("ab", "ba", "", True),
    "peer devices, with locks by mpi": ("AB", "AB", "cuda,mpi", True),
    "equal ordinals of other devices": ("A", "B", "", False),
    "no peer access": ("ab", "ab", "", False),
    "cuda excluded, on sockets": ("A", "A", "tcp", False),
}


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """The environment in which the bindings load the stand-in."""
    pytest.importorskip("cuda.bindings")
    folder, source = tmp_path_factory.mktemp("driver"), TESTS / "gpu" / "stand_in_driver.c"
    build = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1", source, "-ldl"]
    subprocess.run(build, check=True)
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))}


@pytest.mark.parametrize("situation", SITUATIONS)
def test_on_the_stand_in_driver(stand_in, situation):
    first, second, transports, ipc = SITUATIONS[situation]
    ranks = [["-n", 1, "env", f"STAND_IN_DEVICES={devices}", sys.executable, *SUITE] for devices in (first, second)]
    settings = {"OSC_RDMA_TRANSPORTS": transports, "EXPECT_IPC": str(int(ipc))}
    assert_passed(run(["mpiexec", *ranks[0], ":", *ranks[1]], **stand_in, **settings))


@pytest.mark.parametrize("ranks", [1, 3])
def test_other_numbers_of_ranks(stand_in, ranks):
    assert_passed(run_python(ranks, *SUITE, **stand_in))


def test_on_a_real_driver():
    if run([sys.executable, "-c", "from support.gpu import use_device; use_device(0)"]).status:
        pytest.skip("there is no CUDA driver with a device here")
    assert_passed(run_python(2, *SUITE))


def test_host_programs_never_touch_cuda_and_missing_bindings_are_named(stand_in):
    assert_finished(run_program("without_bindings", 2, **stand_in))
