"""Starts MPI jobs with a time limit. A job that overruns prints its stacks, and is killed by process id."""

import contextlib
import importlib.util
import inspect
import os
import resource
import signal
import subprocess
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.process import descendants
from support.reporting import FINISHED

TESTS = Path(__file__).resolve().parents[1]
JOBS = TESTS / "jobs"
COMMON = JOBS / "common"  # the programs that tests of several subjects start
TIME_LIMIT = 60  # below the limit of a test, which would end pytest and leave the job running
NO_TEST_HOSTS = 77  # the status of `tools/two-hosts`
# Outlives a killed rank for a while, so that the launcher does not notice the death before the survivor does.
HIDE_DEATH = ("sh", "-c", '"$@"; status=$?; if [ $status = 137 ]; then sleep 20; echo outlived; fi; exit $status', "sh")
UNDER_MPI4PY = ("-m", "mpi4py")
LAUNCHER = ("-m", "osc_rdma")
INFO = (*LAUNCHER, "--info")
CHECKING = (*LAUNCHER, "--check")
PYTEST = ("-m", "pytest", "--with-mpi", "-q", "-p", "no:cacheprovider")
# For ranks that share a processor. The MPIs would spin on it.
YIELDING = {"OMPI_MCA_mpi_yield_when_idle": "1", "I_MPI_THREAD_YIELD": "1", "I_MPI_SPIN_COUNT": "1"}
OPEN_MPI_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}

needs_torch = pytest.mark.skipif(
    not (os.environ.get("CI") or importlib.util.find_spec("torch")), reason="PyTorch is not installed"
)


@dataclass
class Outcome:
    status: int
    output: str  # both streams, of all ranks

    def reports(self, label):
        """What follows `label` on each line that has it. Launchers and MPIs add lines of their own."""
        return [line.partition(label)[2].strip() for line in self.output.splitlines() if label in line]


def _subject():
    """The folder of the test file that has called, directly or through helpers."""
    files = (Path(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next(file.resolve().parent for file in files if file.name.startswith("test_job_"))


def program(name):
    """The file of that program: beside the calling test, or else in `jobs/common`."""
    paths = [folder / f"{name}.py" for folder in (_subject(), COMMON)]
    for path in paths:
        if path.exists():
            return path
    raise FileNotFoundError(f"there is neither {paths[0]} nor {paths[1]}")


def _environment(settings):
    """The caller's settings of osc_rdma are left out: each test names those that it is about."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("OSC_RDMA_")}
    inherited.pop("PYTHONOPTIMIZE", None)  # it would strip the programs' assertions
    inherited.pop("PYTHONUNBUFFERED", None)  # `print` would write word by word, and the ranks' lines would mix
    path = os.pathsep.join(filter(None, [str(TESTS), str(_subject()), os.environ.get("PYTHONPATH")]))
    python = {"PYTHONPATH": path, "PYTHONFAULTHANDLER": "1", "OPENBLAS_NUM_THREADS": "1"}
    return OPEN_MPI_SETTINGS | inherited | python | settings


def _signal(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))
            os.kill(pid, number)


def _stop(job):
    members = descendants(job.pid)
    _signal([pid for pid in members if not descendants(pid)], signal.SIGABRT)  # faulthandler prints the stacks
    with contextlib.suppress(subprocess.TimeoutExpired):
        job.communicate(timeout=3)
    _signal([*members, job.pid] if job.poll() is None else members, signal.SIGKILL)
    return job.communicate()[0]


def start(command, **settings):
    """Start a command, with these environment variables added."""
    return subprocess.Popen(
        [str(word) for word in command],
        env=_environment(settings),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )


@contextlib.contextmanager
def stopped_if_overdue(job):
    try:
        yield
    except subprocess.TimeoutExpired:
        pytest.fail(f"still running after {TIME_LIMIT} s: {job.args}\n{_stop(job)}", pytrace=False)
    except KeyboardInterrupt:
        _stop(job)
        raise


def wait_for(job):
    with stopped_if_overdue(job):
        output, _ = job.communicate(timeout=TIME_LIMIT)
    print(output)  # shown if the test fails
    return Outcome(job.returncode, output)


def run(command, **settings):
    """Run a command to its end."""
    return wait_for(start(command, **settings))


def run_python(ranks, *arguments, around_job=(), around_rank=(), two_hosts=None, **settings):
    """Run Python under mpiexec. The two prefixes are commands that run the rest of their arguments.

    With `two_hosts`, the options of `tools/two-hosts` (which may be none), half of the ranks are on each test host.
    """
    python = [*around_rank, sys.executable, *arguments]
    if two_hosts is None:
        return run([*around_job, "mpiexec", "-n", ranks, *python], **settings)
    outcome = run([*around_job, TESTS.parent / "tools" / "two-hosts", *two_hosts, ranks // 2, *python], **settings)
    if outcome.status == NO_TEST_HOSTS:
        pytest.skip(outcome.output.strip())
    return outcome


def run_program(name, ranks, *arguments, runner=UNDER_MPI4PY, **options):
    """Run `program(name)`. Under the default runner, an exception on one rank ends all."""
    return run_python(ranks, *runner, program(name), *arguments, **options)


def spmd_tests(*names):
    return [TESTS / "spmd" / f"test_{name}.py" for name in names]


def assert_passed(outcome):
    """For a job that runs `PYTEST`."""
    assert outcome.status == 0
    assert " passed" in outcome.output


def assert_finished(outcome):
    """The program's own assertions all held, and it reached its last line, `finish()`."""
    assert outcome.status == 0
    assert FINISHED in outcome.output


def skip_if_unavailable(outcome):
    """The program has found that this machine or MPI lacks what it needs."""
    if reasons := outcome.reports("unavailable:"):
        pytest.skip(reasons[0])


def assert_finished_or_skip(outcome):
    skip_if_unavailable(outcome)
    assert_finished(outcome)
