"""Shared memory costs what is used, while it is used, and within a batch system's limits."""

import os
from pathlib import Path

import pytest
from support.launch import TESTS, assert_finished, assert_finished_or_skip, run_program


@pytest.mark.parametrize(
    "scenario",
    ["untouched", pytest.param("returned", marks=pytest.mark.alone), "forgotten_by_viewers", "merged", "forked"],
)
def test_the_pages_of_large_windows_are(scenario):
    assert_finished_or_skip(run_program("node_memory", 2, scenario))


@pytest.mark.parametrize("limit", ["address_space", "file_size"])
def test_windows_take_little_more_than_their_size_and_a_refusal_names_the_limit(limit):
    assert_finished(run_program("batch_limits", 3, limit))


@pytest.fixture
def cgroup():
    """A memory cgroup below this process's own, and the name of its limit."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    controller, limit = ("memory", "memory.limit_in_bytes") if "memory" in groups else ("", "memory.max")
    folder = Path("/sys/fs/cgroup", controller, groups[controller].lstrip("/"), f"osc_rdma-test-{os.getpid()}")
    try:
        folder.mkdir()
    except OSError:
        pytest.skip("this user may not make a cgroup")
    try:
        if not (folder / limit).exists():
            pytest.skip("the memory controller is not delegated")
        yield folder, limit
    finally:
        folder.rmdir()


def within(cgroup, total):
    """The command that runs the rest of its arguments under that limit."""
    folder, limit = cgroup
    (folder / limit).write_text(str(total))
    return ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', folder]


def test_a_cgroup_refuses_only_what_could_not_be_filled(cgroup):
    total = 1 << 30
    assert_finished(run_program("batch_limits", 2, "cgroup", total, TESTS, around_rank=within(cgroup, total)))


def test_a_forked_child_cannot_touch_what_there_is_no_room_to_copy(cgroup):
    total = 1 << 29
    outcome = run_program("snapshots", 1, "no_room", total, around_rank=within(cgroup, total))
    assert_finished(outcome)
    assert outcome.output.count("no room to copy") == 4


@pytest.mark.parametrize("transports", ["", "tcp"], ids="through-{}".format)
def test_a_dict_stops_growing_before_its_cgroup_is_full(cgroup, transports):
    options = {"around_rank": within(cgroup, 400 << 20), "OSC_RDMA_TRANSPORTS": transports}
    assert_finished(run_program("full_dict", 2, **options))
