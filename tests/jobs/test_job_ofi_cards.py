"""`ofi` under the rules of each card's provider, which `support/limited_fabric.c` imposes and enforces."""

import pytest
from support.launch import PROGRAMS, PYTEST, assert_finished, assert_passed, run_program, run_python, spmd_tests

WINDOW_TESTS = ("win_operations", "win_regions", "win_random_programs", "win_completion", "notify")


def run_on_card(card, profile, *arguments):
    return run_python(2, PROGRAMS / "on_card.py", profile, *arguments, OSC_RDMA_TRANSPORTS="ofi", **card)


@pytest.mark.parametrize("profile", ["verbs", "undelivered", "cxi", "efa", "opx"])
def test_the_window_tests_pass(card, profile):
    uncaptured = "--capture=sys"  # a violation is written to descriptor 2
    assert_passed(run_on_card(card, profile, *PYTEST[1:], uncaptured, *spmd_tests(*WINDOW_TESTS)))


@pytest.mark.parametrize("profile", ["verbs", "undelivered", "cxi"])
def test_each_operation_takes_the_least_work(card, profile):
    assert_finished(run_program("ofi_work", 2, profile, **card))


def test_a_target_that_holds_the_gil_serves_without_a_descriptor_to_sleep_on(card):
    assert_finished(run_on_card(card, "efa", "mpi4py", PROGRAMS / "busy_target.py"))


def test_the_agent_rests_if_the_provider_cannot_ready_its_descriptor(card):
    assert_finished(run_program("ofi_faults", 2, "idle", **card))


def test_the_cache_of_registrations_is_never_stale_and_is_bounded(card):
    assert_finished(run_program("ofi_memory", 2, "cache", **card))


def test_at_the_limit_of_locked_memory_transfers_still_arrive(card):
    assert_finished(run_program("ofi_memory", 2, "limit", **card))


def test_a_fork_amid_transfers_leaves_the_parent_whole(card):
    assert_finished(run_program("ofi_memory", 2, "fork", **card))


def test_where_a_fork_is_unsafe_no_private_page_is_registered(card):
    assert_finished(run_program("ofi_memory", 2, "fork_unsafe", **card))


def test_detach_waits_for_writes_and_recalls_the_key(card):
    assert_finished(run_program("ofi_memory", 2, "detach", **card))
