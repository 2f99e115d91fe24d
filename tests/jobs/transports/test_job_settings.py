"""`--info` explains the choice of transports, and settings in the environment are obeyed and checked."""

import mpi4py
import pytest
from support.launch import INFO, run_program, run_python


def test_info_names_versions_and_transports():
    outcome = run_python(2, *INFO)
    assert outcome.status == 0
    for word in ("osc_rdma", mpi4py.__version__, "shm", "cma", "fifo", "tcp"):
        assert word in outcome.output


def test_info_says_why_a_transport_was_ruled_out():
    outcome = run_python(2, *INFO, OSC_RDMA_TRANSPORTS="^cma")
    lines = [line for line in outcome.output.splitlines() if "cma" in line and "ruled out" in line]
    assert any("OSC_RDMA_TRANSPORTS" in line.partition("ruled out")[2] for line in lines)


@pytest.mark.parametrize(
    ("setting", "used", "unused"),
    [("mpi", "mpi", "shm"), ("shm,fifo", "fifo", "cma"), ("^fifo,cma,tcp", "mpi", "fifo")],
)
def test_the_environment_allows_and_excludes_transports(setting, used, unused):
    reports = run_program("transports_used", 2, OSC_RDMA_TRANSPORTS=setting).reports("transports:")
    assert len(reports) == 2
    for names in reports:
        assert used in names.split()
        assert unused not in names.split()


@pytest.mark.parametrize(
    ("variable", "value", "valid"),
    [("OSC_RDMA_TRANSPORTS", "shm,fofo", ["cma", "fifo", "tcp"]), ("OSC_RDMA_ACCUMULATE", "nativ", ["fragments"])],
)
def test_a_misspelt_setting_names_the_valid_values(variable, value, valid):
    refusals = run_program("transports_used", 2, **{variable: value}).reports("refused:")
    assert len(refusals) == 2
    for word in (value.rpartition(",")[2], *valid):
        assert all(word in refusal for refusal in refusals)


def test_a_window_that_no_allowed_transport_reaches_is_refused():
    refusals = run_program("transports_used", 2, OSC_RDMA_TRANSPORTS="^shm,cma,fifo,tcp,mpi").reports("refused:")
    assert len(refusals) == 2
    assert all("transport" in refusal.lower() for refusal in refusals)


def test_a_bad_timeout_is_refused_before_any_wait_needs_it():
    refusals = run_program("transports_used", 2, OSC_RDMA_TIMEOUT="0.5").reports("refused:")
    assert ["OSC_RDMA_TIMEOUT" in refusal for refusal in refusals] == [True, True]
