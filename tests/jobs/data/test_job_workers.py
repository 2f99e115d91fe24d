"""Worker processes read stores and arrays, and can't disturb the job."""

import pytest
from support.launch import LAUNCHER, assert_finished, needs_torch, run_program


@pytest.mark.parametrize("transports", ["", "fifo", "tcp", "ofi", "mpi", "shm,mpi", "strict"], ids="through-{}".format)
def test_forked_and_spawned_workers_read_until_the_data_is_freed(shared, transports):
    """A worker never sees the transport. It matters to a spawned one only whether that maps memory, or calls MPI."""
    methods = ["fork", "spawn"] if transports in ("", "tcp", "mpi") else ["fork"]
    assert_finished(shared.run_program("workers", 2, "reading", *methods, OSC_RDMA_TRANSPORTS=transports))


def test_workers_leave_the_mpi_beneath_alone_under_the_launcher_and_a_fork_server():
    assert_finished(run_program("workers", 3, "reading", "spawn", "forkserver", runner=LAUNCHER))


@pytest.mark.parametrize("transports", ["", "tcp"], ids="through-{}".format)
@pytest.mark.parametrize("scenario", ["killed", "freed_meanwhile"])
def test_a_read_may_be_cut_short(shared, scenario, transports):
    run = run_program if scenario == "killed" else shared.run_program
    assert_finished(run("workers", 2, scenario, OSC_RDMA_TRANSPORTS=transports))


def test_a_child_cannot_finish_its_parents_read(shared):
    assert_finished(shared.run_program("workers", 2, "inherited", OSC_RDMA_TRANSPORTS="mpi"))


def test_a_worker_needs_no_mpi_and_maps_the_data_read_only(shared):
    assert_finished(shared.run_program("workers", 2, "without_mpi"))


@pytest.mark.parametrize(("transports", "outcome"), [("tcp", "works"), ("mpi", "refused")])
def test_only_a_transport_that_calls_mpi_needs_its_threads(transports, outcome):
    settings = {"OSC_RDMA_TRANSPORTS": transports, "MPI4PY_RC_THREAD_LEVEL": "single"}
    assert_finished(run_program("workers", 2, "single_threaded", outcome, **settings))


def test_the_relay_checks_the_key_and_the_orders(shared):
    assert_finished(shared.run_program("workers", 2, "malformed"))


@needs_torch
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_data_loader_reads_every_sample_once(shared, method):
    assert_finished(shared.run_program("workers", 2, "data_loader", method, OSC_RDMA_TRANSPORTS="tcp"))


@pytest.mark.parametrize("scenario", ["reading fork spawn", "killed"])
def test_workers_read_across_hosts(scenario):
    assert_finished(run_program("workers", 2, *scenario.split(), two_hosts=()))
