"""Keeps a test run from hanging: a time limit for each test, and one failing rank ends the whole job.

MPI is imported only under `--with-mpi`, since the other tests start jobs of their own.
"""

import faulthandler
import os
import sys
import time

import pytest

pytest.register_assert_rewrite("support")

TIME_LIMIT = float(os.environ.get("OSC_RDMA_TEST_TIME_LIMIT", "120"))
STDERR = pytest.StashKey[int]()


def _world(config):
    """The communicator of the ranks that run these tests together, or None in a plain run."""
    if not config.getoption("--with-mpi", False):
        return None
    from mpi4py import MPI

    return MPI.COMM_WORLD


def _end_job_on_failure(config, report):
    world = _world(config)
    if report.failed and world is not None and world.size > 1:
        sections = "".join(f"--- {title}\n{text}\n" for title, text in report.sections)
        heading = f"FAILED on rank {world.rank} of {world.size}: {report.nodeid}"
        os.write(config.stash[STDERR], f"\n{heading}\n{report.longreprtext}\n{sections}".encode())
        time.sleep(0.3)  # launchers drop output that is still in a pipe at the abort
        world.Abort(1)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    config.addinivalue_line("markers", "time_limit(seconds): replaces the default time limit of a test")
    config.addinivalue_line("markers", "alone: depends on a figure or the pace of the host, which other tests change")
    config.addinivalue_line("markers", "unchecked(reason): is skipped where OSC_RDMA_CHECK is set")
    config.stash[STDERR] = os.dup(2)  # descriptor 2 itself is captured while a test runs
    world = _world(config)
    if world is not None and world.rank > 0:
        sys.stdout = open(os.devnull, "w")


def pytest_runtest_setup(item):
    if os.environ.get("OSC_RDMA_CHECK") == "1" and (marker := item.get_closest_marker("unchecked")):
        pytest.skip(marker.args[0])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    marker = item.get_closest_marker("time_limit")
    seconds = marker.args[0] if marker else TIME_LIMIT
    faulthandler.dump_traceback_later(seconds, exit=True, file=item.config.stash[STDERR])
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    _end_job_on_failure(item.config, report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    _end_job_on_failure(collector.config, report)
    return report
