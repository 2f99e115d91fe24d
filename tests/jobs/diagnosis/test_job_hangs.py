"""Deadlocks get one report, mismatched collective calls an error, and ranks that are only slow nothing."""

import pytest
from support.launch import CHECKING, assert_finished, run_program
from support.reports import lines_named, marked_lines, reports_in


def assert_one_deadlock(outcome, name, *texts):
    (report,) = reports_in(outcome.output, "deadlock")
    assert lines_named(report, "hangs") == marked_lines("hangs")[name]
    assert [text for text in texts if text not in report] == []


@pytest.mark.parametrize(
    ("name", "ranks", "transports", "texts"),
    [
        ("ring_of_locks", 5, "", ["5 ranks", "rank 4 at", "wants the lock of rank 0, which rank 0 holds"]),
        ("ring_of_locks", 2, "mpi", ["wants the lock of rank 1, which rank 1 holds"]),
        ("locks_of_bystanders", 4, "tcp", ["lock of rank 3, which rank 2 holds", "lock of rank 0, which rank 1 holds"]),
        ("lock_all_and_fence", 3, "", ["while rank 2 holds those of all ranks", "rank 0 to reach this fence"]),
        ("fences_of_two_windows", 3, "ofi", ["rank 0 to reach this fence"]),
        ("starts_before_posts", 1, "", ["a rank waits for itself", "rank 0 to call Post"]),
        ("wait_for_one_of_two", 3, "", ["waits for rank 2 to call Complete"]),
        ("creation_and_free", 3, "", ["rank 0 to free this too", "this collective call"]),
        ("creation_and_free", 2, "tcp", ["rank 0 to free this too", "this collective call"]),
        ("windows_of_pairs", 4, "", ["4 ranks"]),
        ("array_creation_and_sync", 2, "", ["rank 1 to reach this fence", "this collective call, rank 0 among them"]),
        ("share_and_save", 3, "", ["this collective call"]),
        ("creation_among_fewer_ranks", 3, "", ["this collective call, rank 1 among them"]),
        ("unequal_updates", 3, "tcp", ["rank 2 to begin this update of the ghost cells"]),
        ("ring_of_collective_calls", 10, "", ["10 ranks"]),
        ("mutex_and_sync", 2, "", ["wants the lock of rank 0"]),
    ],
)
def test_under_check_a_deadlock_is_reported_and_ends_the_job(name, ranks, transports, texts):
    outcome = run_program("hangs", ranks, name, runner=CHECKING, OSC_RDMA_TRANSPORTS=transports)
    assert_one_deadlock(outcome, name, *texts)
    assert outcome.status


def test_a_deadlock_between_hosts_is_reported_once_within_ten_seconds_with_no_option():
    outcome = run_program("hangs", 4, "lock_all_and_fence", 9, runner=(), two_hosts=())
    assert_one_deadlock(outcome, "lock_all_and_fence", "while rank 3 holds those of all ranks")


@pytest.mark.parametrize(("ranks", "transports"), [(2, "mpi"), (3, "tcp"), (5, "")])
def test_collective_calls_that_do_not_match_fail_on_all_ranks_and_leave_the_window_usable(ranks, transports):
    outcome = run_program("hangs", ranks, "mismatches", OSC_RDMA_TRANSPORTS=transports)
    assert_finished(outcome)
    assert not outcome.reports("osc_rdma:")


@pytest.mark.parametrize(("name", "ranks"), [("slow_ranks", 4), ("a_thread_ends_it", 2)])
def test_a_wait_that_will_end_is_not_reported(name, ranks):
    outcome = run_program("hangs", ranks, name, runner=CHECKING)
    assert_finished(outcome)
    assert not outcome.reports("osc_rdma:")


def test_any_long_wait_is_reported_once_if_that_is_asked_for():
    outcome = run_program("hangs", 3, "slow_ranks", OSC_RDMA_HANG_REPORT="1.5")
    assert_finished(outcome)
    first, second = sorted(reports_in(outcome.output, "long wait"))
    assert "rank 1 has waited" in first and "wants the lock of rank 2" in first
    assert "rank 2 has waited" in second and "rank 0 to call Post" in second
    assert lines_named(first + second, "hangs") == marked_lines("hangs")["slow_ranks"]
    assert "deadlock" not in outcome.output
