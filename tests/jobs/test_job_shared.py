"""A shared job keeps the tests that use it apart."""

import pytest
from support import shared_jobs
from support.shared_jobs import SharedJobs

PROGRAM = """
import atexit, os, sys, time
from mpi4py import MPI
if MPI.COMM_WORLD.rank == 1:
    print("ran:", sys.argv[1], os.getpid(), file=sys.stderr, flush=True)
    exec(sys.argv[1])
"""


@pytest.fixture
def jobs(tmp_path_factory):
    return SharedJobs(tmp_path_factory)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    return tmp_path / "program.py"


def test_each_scenario_gets_its_own_outcome_and_a_failure_spares_the_next(jobs, path):
    scenarios = ["1", "2", "time.sleep(0.3);1/0", "4"]
    outcomes = [jobs.run_file(path, 2, scenario) for scenario in scenarios]
    jobs.end()
    ran, pids = zip(*(line.split() for outcome in outcomes for line in outcome.reports("ran:")), strict=True)
    assert list(ran) == scenarios
    assert [outcome.status == 0 for outcome in outcomes] == [True, True, False, True]
    assert pids[0] == pids[1] == pids[2] != pids[3]


def test_a_scenario_that_overruns_fails_with_its_stack(jobs, path, monkeypatch):
    assert jobs.run_file(path, 2, "pass").status == 0
    monkeypatch.setattr(shared_jobs, "TIME_LIMIT", 0.5)
    with pytest.raises(pytest.fail.Exception, match=r"(?s)still running.*most recent call first"):
        jobs.run_file(path, 2, "time.sleep(60)")


def test_a_bad_exit_is_a_failure(jobs, path):
    # Without the Finalize, MPICH's launcher now and then leaves the other rank waiting in its own.
    assert jobs.run_file(path, 2, "atexit.register(lambda: (MPI.Finalize(), os._exit(3)))").status == 0
    with pytest.raises(AssertionError, match="at the exit"):
        jobs.end()
