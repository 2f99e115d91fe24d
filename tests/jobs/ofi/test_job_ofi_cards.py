"""`ofi` under the rules of each card's provider, which `support/limited_fabric.c` imposes and enforces."""

import pytest
from support.launch import PYTEST, assert_finished, assert_passed, program, run_program, run_python, spmd_tests

WINDOW_TESTS = ("win_operations", "win_regions", "win_random_programs", "win_completion", "notify")


def run_on_card(card, profile, *arguments):
    return run_python(2, program("on_card"), profile, *arguments, OSC_RDMA_TRANSPORTS="ofi", **card)


@pytest.mark.parametrize("profile", ["verbs", "undelivered", "cxi", "efa", "opx"])
def test_the_window_tests_pass(card, profile):
    uncaptured = "--capture=sys"  # a violation is written to descriptor 2
    assert_passed(run_on_card(card, profile, *PYTEST[1:], uncaptured, *spmd_tests(*WINDOW_TESTS)))


@pytest.mark.parametrize("profile", ["verbs", "undelivered", "cxi"])
def test_each_operation_takes_the_least_work(card, profile):
    assert_finished(run_program("ofi_work", 2, profile, **card))


def test_a_target_that_holds_the_gil_serves_without_a_descriptor_to_sleep_on(card):
    assert_finished(run_on_card(card, "efa", "mpi4py", program("busy_target")))


@pytest.mark.parametrize("wait", ["CANNOT_TRY", "ALWAYS_READY"])
def test_the_agent_rests_if_the_descriptor_is_of_no_use(card, wait):
    assert_finished(run_program("ofi_faults", 2, "idle", wait, **card))


def test_on_efa_the_agent_gets_a_descriptor_and_still_looks_by_itself(card):
    assert_finished(run_program("ofi_faults", 2, "backoff", **card))


def test_a_flush_means_arrival_on_a_host_with_two_cards(card):
    assert_finished(run_program("ofi_faults", 2, "late_landing", **card))


def test_cxi_takes_a_put_from_a_read_only_mapping(card):
    assert_finished(run_program("ofi_memory", 2, "read_only", **card))


def test_verbs_locks_little_memory_for_each_peer(card):
    assert_finished(run_program("ofi_memory", 4, "peers", **card))


@pytest.mark.parametrize("flavor", ["create", "dynamic"])
def test_windows_leave_locked_memory_for_later_connections(card, flavor):
    assert_finished(run_program("ofi_memory", 4, "reserve", flavor, **card))


def test_a_window_gets_its_huge_pages_before_it_is_registered(card):
    outcome = run_program("ofi_memory", 2, "huge_pages", **card)
    assert_finished(outcome)
    if outcome.reports("no huge pages"):
        pytest.skip("this kernel gives shared memory no huge pages")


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
