"""Plug-ins are found, chosen or ruled out with a reason."""

import sys

import pytest
from support.launch import INFO, run_python
from support.plugins import transports_used


@pytest.mark.parametrize(
    ("setting", "chosen"),
    [("", {"eager"}), ("^eager", {"shm", "fifo"}), ("mpi,modest,strict", {"modest"})],
)
def test_the_allowed_transport_of_highest_priority_is_chosen(install, setting, chosen):
    path = install(eager="Eager", modest="Modest")
    assert transports_used(PYTHONPATH=path, OSC_RDMA_TRANSPORTS=setting) - {"cma"} == chosen


def test_a_plugin_between_cma_and_fifo_does_not_hide_fifo(install):
    assert transports_used(PYTHONPATH=install(middling="Middling")) in ({"shm", "cma", "fifo"}, {"shm", "middling"})


def test_a_plugin_that_one_rank_cannot_use_is_ruled_out_with_the_reason(install):
    path = install(absent="Absent", missing="Missing", misnamed="Misnamed", modest="Modest")
    second_rank = (":", "-n", 1, "env", "ABSENT_BECAUSE=no card here", sys.executable, *INFO)
    outcome = run_python(1, *INFO, *second_rank, PYTHONPATH=path)
    assert outcome.status == 0
    for name, reason in {
        "absent": "on rank 1, no card here",
        "missing": "failed to load: AttributeError",
        "misnamed": "not a subclass of osc_rdma.Transport named 'misnamed'",
        "modest": "higher priority",
        "strict": "only where it is named",
    }.items():
        assert reason in outcome.reports(f"{name}: ruled out:")[0]


def test_a_plugin_on_only_some_ranks_is_ruled_out(install):
    second_rank = (":", "-n", 1, "env", f"PYTHONPATH={install(eager='Eager')}", sys.executable, *INFO)
    outcome = run_python(1, *INFO, *second_rank)
    assert outcome.status == 0
    assert outcome.reports("eager: ruled out:") == ["on rank 0, it is not installed"]
