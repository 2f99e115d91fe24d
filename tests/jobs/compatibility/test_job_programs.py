"""Programs that work on native windows work on ours, however they use MPI."""

import pytest
from support.launch import assert_finished, assert_finished_or_skip, run_program, skip_if_unavailable


@pytest.mark.parametrize("scenario", ["leak_communicators", "forget_in_different_orders"])
def test_freed_windows_hold_no_communicators_though_programs(scenario):
    assert_finished(run_program("unusual_programs", 2, scenario))


@pytest.mark.parametrize("transports", ["", "tcp", "mpi", "strict"], ids="through-{}".format)
def test_a_program_may_replace_the_pickle_of_mpi4py(transports):
    assert_finished(run_program("unusual_programs", 2, "replace_pickle", OSC_RDMA_TRANSPORTS=transports))


@pytest.mark.parametrize(("transports", "ending"), [("^mpi", "freed"), ("^mpi", "leaked"), ("tcp", "freed")])
@pytest.mark.alone
def test_a_disconnected_peer_costs_nothing(transports, ending):
    assert_finished_or_skip(run_program("unusual_programs", 1, "spawn_workers", ending, OSC_RDMA_TRANSPORTS=transports))


def test_a_program_may_use_only_sessions_of_the_mpi_beneath():
    outcome = run_program("session_only", 2, runner=())
    skip_if_unavailable(outcome)
    assert (outcome.status, len(outcome.reports("session finalized"))) == (0, 2)


@pytest.mark.parametrize("ranks", [2, 3])
def test_an_interrupted_creation_lets_late_peers_neither_hang_nor_reach_other_memory(ranks):
    assert_finished(run_program("interrupted_creation", ranks))


def test_the_agent_has_the_programs_priority_and_all_of_its_processors():
    assert_finished_or_skip(run_program("agent_placement", 2, runner=(), OMP_PROC_BIND="true"))
