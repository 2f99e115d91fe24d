"""Runs tests/gpu on the stand-in driver, in each situation that picks another route, and on a real driver if any.

Every job compiles the kernels with the real NVRTC, though the stand-in runs its own build of them.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.launch import (
    INFO,
    PYTEST,
    TESTS,
    assert_finished,
    assert_passed,
    needs_torch,
    run,
    run_program,
    run_python,
)

import osc_rdma

SUITE = (*PYTEST, TESTS / "gpu")
ORDERED = "ticket or order or pipeline"
# What ranks 0 and 1 see, the transports, how exportable memory is then reached, and the tests that this bears on.
SITUATIONS = {
    "one device under other ordinals": ("AB", "BA", "", "mapped", ""),
    "peer devices without atomics": ("12", "12", "", "mapped without atomics", ORDERED),
    "peer devices, with locks by mpi": ("AB", "AB", "cuda,mpi", "mapped without agent", f"{ORDERED} or refused"),
    "devices without peer access, on sockets": (
        "ab",
        "ab",
        "cuda,tcp",
        "served",
        f"{ORDERED} or nests or random_programs",
    ),
}
ARRAY_TESTS = [Path(__file__).with_name(f"{name}.py") for name in ("library_arrays", "library_data", "random_arrays")]
# The ranks, the devices that they see, the transports, how blocks are then reached, and the tests.
ARRAY_SITUATIONS = {
    "three ranks on two peer devices": (3, "AB", "", "mapped", ARRAY_TESTS[:2]),
    "random, on one device": (2, "A", "", "mapped", ARRAY_TESTS[2:]),
    "peer devices without atomics": (2, "12", "", "mapped without atomics", ARRAY_TESTS[:1]),
    "devices without peer access, on sockets": (2, "ab", "cuda,tcp", "served", ARRAY_TESTS[:2]),
    "random, on sockets": (2, "ab", "cuda,tcp", "served", ARRAY_TESTS[2:]),
}


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """The environment in which the bindings load the stand-in."""
    pytest.importorskip("cuda.bindings")
    folder, package = tmp_path_factory.mktemp("driver"), Path(osc_rdma.__file__).parent
    options = "-std=c++17 -O1 -ffp-contract=off -fno-strict-aliasing -fPIC -shared -pthread -Wl,-soname,libcuda.so.1"
    includes = [f"-I{package / each}" for each in ("_memory/device", "_datatypes")]
    source = TESTS / "gpu" / "stand_in_driver.cpp"
    subprocess.run(["c++", *options.split(), *includes, "-o", folder / "libcuda.so.1", source, "-ldl"], check=True)
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))}


@pytest.mark.parametrize("situation", SITUATIONS)
def test_on_the_stand_in_driver(stand_in, situation):
    *seen, transports, route, chosen = SITUATIONS[situation]
    ranks = [["-n", 1, "env", f"STAND_IN_DEVICES={devices}", sys.executable, *SUITE, "-k", chosen] for devices in seen]
    settings = {"OSC_RDMA_TRANSPORTS": transports, "EXPECTED_ROUTE": route}
    assert_passed(run(["mpiexec", *ranks[0], ":", *ranks[1]], **stand_in, **settings))


@pytest.mark.parametrize("situation", ARRAY_SITUATIONS)
def test_arrays_and_data_on_the_stand_in_driver(stand_in, situation):
    ranks, devices, transports, route, tests = ARRAY_SITUATIONS[situation]
    settings = {"STAND_IN_DEVICES": devices, "OSC_RDMA_TRANSPORTS": transports, "EXPECTED_ROUTE": route}
    assert_passed(run_python(ranks, *PYTEST, *tests, LIBRARY="imitation", **stand_in, **settings))


@needs_torch
def test_arrays_and_data_on_pytorchs_cpu_tensors():
    assert_passed(run_python(2, *PYTEST, *ARRAY_TESTS, LIBRARY="torch:cpu", OMP_NUM_THREADS="1"))


@pytest.fixture(scope="module")
def real_driver():
    """The environment in which ranks share one real GPU."""
    if run([sys.executable, "-c", "from cuda.bindings.driver import cuInit; assert not cuInit(0)[0]"]).status:
        pytest.skip("there is no CUDA driver with a device here")
    return {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}


def test_on_a_real_driver(real_driver):
    assert_passed(run_python(2, *SUITE, **real_driver))


@pytest.mark.parametrize("library", ["torch:cuda", "cupy"])
def test_arrays_and_data_on_a_real_driver(real_driver, library):
    pytest.importorskip(library.partition(":")[0])
    assert_passed(run_python(2, *PYTEST, *ARRAY_TESTS, LIBRARY=library, EXPECTED_ROUTE="mapped", **real_driver))


def test_a_funneled_program_feeds_its_gpu_from_a_worker_and_exits_without_free(stand_in):
    assert_finished(run_program("plain_program", 3, MPI4PY_RC_THREAD_LEVEL="funneled", **stand_in))


@pytest.mark.parametrize("transports", ["", "cuda,tcp"], ids=["rings", "sockets"])
def test_a_gpu_that_fails_under_its_agent_is_reported_on_both_sides(stand_in, transports):
    assert_finished(run_program("failing_target", 2, OSC_RDMA_TRANSPORTS=transports, **stand_in))


@needs_torch
def test_real_tensors_go_by_the_exchange_interface():
    assert_finished(run_program("host_tensors", 1))


def test_host_programs_never_touch_cuda_and_missing_bindings_are_named(stand_in):
    assert_finished(run_program("without_bindings", 2, **stand_in))


@pytest.mark.parametrize(
    ("devices", "line"), [("A", "device memory by cuda"), ("", "cuda: ruled out: on rank 0, no GPU")]
)
def test_info_names_cuda_only_where_a_device_answers(stand_in, devices, line):
    output = run_python(1, *INFO, STAND_IN_DEVICES=devices, **stand_in).output
    assert line in output
    assert output.count("cuda") == 1
