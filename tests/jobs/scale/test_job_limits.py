"""There are no arbitrary limits on regions, windows, pending operations or shared memory."""

import os
import shutil

import pytest
from support.launch import assert_finished, run, run_program


def test_a_hundred_thousand_regions_are_attached_and_reached():
    assert_finished(run_program("many_regions", 2))


def test_five_thousand_windows_live_under_a_limit_of_1024_descriptors():
    assert_finished(run_program("many_windows", 2))


def test_a_million_operations_before_one_flush_take_bounded_memory():
    assert_finished(run_program("many_operations", 2))


def test_windows_are_not_limited_by_a_small_dev_shm():
    as_root = ["--map-root-user"] if os.geteuid() else []
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    private_dev_shm = ["unshare", "--mount", *as_root, "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or run([*private_dev_shm, "true"]).status != 0:
        pytest.skip("mount namespaces are not allowed here")
    assert_finished(run_program("large_window", 2, around_job=private_dev_shm))
