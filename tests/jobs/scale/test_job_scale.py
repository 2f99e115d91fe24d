"""What a rank sends and holds must grow no faster than docs/performance.md says."""

import json

import pytest
from support.launch import TESTS, YIELDING, assert_finished, run_program, run_python
from support.plugins import search_path


def test_synchronisation_reaches_few_ranks_of_other_hosts():
    assert_finished(run_program("growth", 6, "peers", **YIELDING))


def test_a_value_that_all_ranks_share_takes_no_gather():
    assert_finished(run_program("growth", 3, "values", **YIELDING))


def test_a_waiter_far_back_in_a_queue_looks_seldom():
    assert_finished(run_program("growth", 2, "queue", OSC_RDMA_TRANSPORTS="tcp"))


@pytest.mark.parametrize("transports", [pytest.param("^mpi", id="tcp"), pytest.param("^tcp,mpi", id="ofi")])
def test_the_counts_on_three_hosts(transports, tmp_path):
    suite = ("-m", "benchmarks", "counts", "--quick", "--out", tmp_path)
    for folder in ("benchmarks", "examples"):  # without the source of the package, which may be an installed one
        (tmp_path / folder).symlink_to(TESTS.parent / folder)
    settings = {"OSC_RDMA_TRANSPORTS": transports, "PYTHONPATH": search_path(tmp_path), **YIELDING}
    outcome = run_python(4, *suite, two_hosts=("--hosts", 3), **settings)  # two ranks on each
    assert outcome.status == 0
    rows = json.loads((tmp_path / "counts-n6.json").read_text())["rows"]
    counts = {(row["case"]["group"], row["case"]["name"]): row["costs"]["osc_rdma"] for row in rows}
    # An all-gather of 112 bytes a rank, and a barrier of three rounds.
    assert counts["a further window", "MPI calls"] == 4
    assert counts["a further window", "MPI bytes"] == 6 * 112 + 3 * 16
    assert counts["Free", "MPI calls"] == 3
    assert counts["Fence, all targets", "MPI calls"] == counts["Lock_all", "MPI calls"] == 0
    assert counts["Lock_all", "messages"] >= 2 * 2  # the meter sees a question to each other host, and its answer
    assert counts["Fence, all targets", "connections at most"] == (8 if transports == "^mpi" else 4)
