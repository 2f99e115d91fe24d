"""The memory limits of both versions of cgroups, on made-up trees of /proc and /sys."""

import os

import pytest

from osc_rdma._system import limits

UNLIMITED_IN_1 = 9223372036854771712
FILES = {
    1: ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    2: ("", "memory.max", "memory.current", ""),
}


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_ROOT", tmp_path)
    (tmp_path / "proc/self").mkdir(parents=True)
    return tmp_path


def add_group(root, version, group, limit):
    """It uses 700 bytes, of which 300 are cached files."""
    controller, limit_file, usage_file, prefix = FILES[version]
    folder = root / "sys/fs/cgroup" / controller / group
    folder.mkdir(parents=True, exist_ok=True)
    (folder / limit_file).write_text(f"{limit}\n")
    (folder / usage_file).write_text("700\n")
    (folder / "memory.stat").write_text(f"rss 400\n{prefix}active_file 100\n{prefix}inactive_file 200\n")


def limits_with(root, membership):
    (root / "proc/self/cgroup").write_bytes(os.fsencode(membership))
    return [(each.total, each.available) for each in limits.of_cgroups()]


@pytest.mark.parametrize(
    ("version", "membership", "unlimited"),
    [
        (2, "0::/slurm/job/step\n", "max"),
        (1, "5:cpu,cpuacct:/\n4:memory:/slurm/job/step\n1:name=systemd:/other\n", UNLIMITED_IN_1),
        (1, "4:memory:/slurm/job/step\n0::/other\n", UNLIMITED_IN_1),
        (1, "4:cpuset,memory:/slurm/job/step\n", UNLIMITED_IN_1),
        (1, "5:pids:/caf\udce9\n4:memory:/slurm/job/step\n", UNLIMITED_IN_1),
    ],
    ids=["version-2", "version-1", "both-versions", "shared-hierarchy", "latin-1"],
)
def test_a_group_is_limited_by_itself_and_by_those_above(root, version, membership, unlimited):
    for group, limit in {"slurm": 5000, "slurm/job": unlimited, "slurm/job/step": 1000, "other": 10}.items():
        add_group(root, version, group, limit)
    assert limits_with(root, membership) == [(1000, 600), (5000, 4600)]


def test_a_container_finds_its_limit_where_its_group_is_mounted_as_the_root(root):
    add_group(root, 1, "", 1000)
    assert limits_with(root, "4:memory:/docker/0123\n") == [(1000, 600)]
