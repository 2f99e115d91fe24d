"""Python processes that a program spawns get osc_rdma too, and windows with any others are native."""

import sysconfig
import venv
from pathlib import Path

import pytest
from support.launch import LAUNCHER, assert_finished, run_program


@pytest.fixture(scope="module", autouse=True)
def _native_spawning():
    if run_program("spawning", 1, "natively").status:
        pytest.skip("this MPI cannot spawn here")


@pytest.fixture
def python_without_package(tmp_path):
    venv.create(tmp_path, symlinks=True)
    (packages,) = tmp_path.glob("lib/*/site-packages")
    for name in ("mpi4py", "numpy"):
        home = Path(__import__(name).__file__).parents[1]
        for source in home.glob(f"{name}*"):
            (packages / source.name).symlink_to(source)
    for library in Path(sysconfig.get_path("data"), "lib").iterdir():  # of an MPI that pip has installed
        if not library.name.startswith("python"):
            (tmp_path / "lib" / library.name).symlink_to(library)
    return tmp_path / "bin" / "python"


@pytest.mark.parametrize("kind", ["interpreters", "scripts"])
def test_every_way_to_start_python_gets_our_windows(tmp_path, kind):
    assert_finished(run_program("spawning", 1, "forms", kind, tmp_path, runner=LAUNCHER))


@pytest.mark.parametrize("options", [(), ("--share-numpy",)], ids=["plain", "sharing"])
def test_spawn_multiple_and_futures_pass_on_the_launchers_options(options):
    assert_finished(run_program("spawning", 1, "several", bool(options), runner=(*LAUNCHER, *options)))


def test_a_python_without_the_package_runs_as_before_and_gets_native_windows(python_without_package):
    assert_finished(run_program("spawning", 1, "without_package", python_without_package, runner=LAUNCHER))


@pytest.mark.parametrize(("scenario", "ranks"), [("hidden", 1), ("families", 2), ("rejoined", 1)])
def test_a_window_is_ours_only_where_all_know_of_each_other(scenario, ranks):
    assert_finished(run_program("mixes", ranks, scenario, runner=LAUNCHER))


def test_a_launched_child_makes_native_windows_with_a_native_parent():
    assert_finished(run_program("mixes", 1, "native_parent"))
