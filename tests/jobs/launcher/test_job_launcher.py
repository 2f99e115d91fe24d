"""`python -m osc_rdma` and `install()` run unchanged programs as Python would, but on our windows."""

import sys

import pytest
from support.launch import LAUNCHER, YIELDING, assert_finished, needs_torch, program, run, run_program, run_python

import osc_rdma

RUNNERS = {
    "alone": LAUNCHER,
    "inside mpi4py": ("-m", "mpi4py", *LAUNCHER),
    "around mpi4py": (*LAUNCHER, "-m", "mpi4py"),
}
SURROUNDINGS = program("surroundings")


@pytest.mark.parametrize("runner", RUNNERS)
def test_an_unchanged_program_gets_our_windows(runner):
    assert_finished(run_program("unchanged", 2, runner=RUNNERS[runner]))


def test_install_does_the_same_from_code():
    code = "import osc_rdma; osc_rdma.install(); osc_rdma.install(); import unchanged"
    assert_finished(run_python(2, "-m", "mpi4py", "-c", code))


@pytest.mark.parametrize(
    "form", [[SURROUNDINGS], ["-m", "surroundings"], ["-c", SURROUNDINGS.read_text()]], ids=["script", "module", "code"]
)
def test_a_program_has_the_surroundings_of_plain_python(form):
    arguments = [*form, "one", "--info", "-m", "two words"]
    plain = run([sys.executable, *arguments]).reports("surroundings:")
    assert plain
    assert run_python(1, *LAUNCHER, *arguments).reports("surroundings:") == plain


@pytest.mark.parametrize(("argument", "status"), [("None", 0), ("7", 7), ("'a complaint'", 1)])
def test_the_exit_status_is_the_programs(argument, status):
    assert run_python(1, *LAUNCHER, "-c", f"raise SystemExit({argument})").status == status


@pytest.mark.parametrize("runner", RUNNERS)
def test_an_uncaught_exception_ends_the_ranks_that_wait(runner):
    outcome = run_program("uncaught", 2, runner=RUNNERS[runner])
    assert outcome.status != 0
    assert "rank 1 gives up" in outcome.output


def test_a_stuck_callback_does_not_hold_up_the_abort():
    code = (
        "import threading\n"
        "from osc_rdma import direct\n"
        "context, begun = direct.Context(), threading.Event()\n"
        "descriptor = context.expose(bytearray(1)).descriptor\n"
        "if descriptor.rank: context.close()\n"
        "context.put_async(descriptor, b'x', on_done=lambda _: begun.set() or threading.Event().wait())\n"
        "begun.wait()\n"
        "raise RuntimeError('rank 0 gives up')\n"
    )
    outcome = run_python(2, "-m", "mpi4py", "-c", code)
    assert outcome.status != 0
    assert "rank 0 gives up" in outcome.output


@pytest.mark.parametrize("arguments", [[], ["--no-such-option"], ["-m"], ["-c"]], ids=" ".join)
def test_a_bad_command_line_prints_the_usage(arguments):
    outcome = run([sys.executable, *LAUNCHER, *arguments])
    assert outcome.status == 2
    assert "usage" in outcome.output.lower()


@pytest.mark.parametrize("runner", [(), LAUNCHER], ids=["imported", "launched"])
def test_a_program_may_initialise_mpi_itself(runner):
    assert_finished(run_program("own_init", 2, runner=runner))


@pytest.mark.parametrize("runners", [(LAUNCHER, ()), ((), LAUNCHER, LAUNCHER)], ids=["first", "last two"])
def test_a_window_is_native_if_a_command_of_the_mpiexec_line_is(runners):
    mixes = [program("mixes"), "commands"]
    words = [word for runner in runners for word in (":", "-n", 1 + (not runner), sys.executable, *runner, *mixes)]
    assert_finished(run(["mpiexec", *words[1:]]))


@pytest.mark.parametrize("scenario", ["late", "key_on_some"])
def test_ranks_that_differ_agree_on_a_native_window(scenario):
    assert_finished(run_program("mixes", 3, scenario))


def test_a_forked_child_has_the_values_of_the_fork():
    assert_finished(run_program("snapshots", 2, "values", runner=(*LAUNCHER, "--share-numpy")))


def test_a_fork_copies_only_what_is_private_and_touched():
    assert_finished(run_program("snapshots", 1, "costs", runner=LAUNCHER))


def test_the_window_users_of_mpi4py_util_work():
    assert_finished(run_program("util_sync", 3))


def test_share_numpy_makes_ordinary_arrays_shareable():
    assert_finished(run_program("share_numpy", 2, runner=(*LAUNCHER, "--share-numpy")))


@pytest.mark.parametrize("name", [*osc_rdma.__all__, "testing"])
def test_a_public_name_may_be_the_programs_first_import(name):
    code = f"from osc_rdma import {name}; from mpi4py import MPI; print('ours:', hasattr(MPI.Win, 'stats'))"
    assert run_python(1, *LAUNCHER, "-c", code).reports("ours:") == ["True"]


@needs_torch
def test_torchrun_runs_a_script_for_torch_distributed_on_two_hosts():
    outcome = run_program("torch_script", 4, runner=(*LAUNCHER, "--torchrun"), two_hosts=(), **YIELDING)
    assert outcome.status == 0
    assert sorted(outcome.reports("joined:")) == [f"{rank} {rank % 2} 2 {rank // 2} 2 host0 6" for rank in range(4)]


def test_torchrun_keeps_the_users_settings():
    code = "import os; print('set:', *map(os.getenv, 'LOCAL_RANK MASTER_ADDR MASTER_PORT OMP_NUM_THREADS'.split()))"
    outcome = run_python(2, *LAUNCHER, "--torchrun", "-c", code, MASTER_PORT="29517", OMP_NUM_THREADS="3")
    assert sorted(outcome.reports("set:")) == ["0 127.0.0.1 29517 3", "1 127.0.0.1 29517 3"]
