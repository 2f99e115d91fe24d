"""GlobalArray on more ranks than the suite has, in bounded memory, and with saves that fail."""

import os

import numpy as np
import pytest
from support.launch import PYTEST, assert_finished, run_program, run_python, spmd_tests


@pytest.mark.parametrize("ranks", [3, 6])
def test_random_blocks_behave_as_numpy(ranks):
    outcome = run_python(ranks, *PYTEST, *spmd_tests("array_random"), OSC_RDMA_TEST_EXAMPLES="15")
    assert (outcome.status, "3 passed" in outcome.output) == (0, True)


@pytest.mark.parametrize("transports", ["", "tcp"], ids="through-{}".format)
def test_temporaries_stay_under_64_mib(transports):
    assert_finished(run_program("large_arrays", 2, "bounded", OSC_RDMA_TRANSPORTS=transports))


@pytest.mark.parametrize("kind", ["store", "read", "accumulate"])
def test_a_free_under_a_thread_that_copies_is_an_error_there(shared, kind):
    assert_finished(shared.run_program("large_arrays", 2, "freed_under_a_thread", kind))


def test_arrays_come_from_and_go_to_zarr_and_hdf5(tmp_path):
    if not os.environ.get("CI"):
        pytest.importorskip("h5py"), pytest.importorskip("zarr")
    assert_finished(run_program("array_libraries", 3, tmp_path))


@pytest.fixture
def old_file(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(5))
    yield tmp_path / "a.npy"
    assert np.load(tmp_path / "a.npy").tolist() == [0, 1, 2, 3, 4]


def test_a_failed_save_leaves_only_the_old_file(old_file):
    assert_finished(run_program("large_arrays", 2, "save_fails", old_file))
    assert os.listdir(old_file.parent) == ["a.npy"]


def test_a_killed_save_leaves_the_old_file_whole(old_file):
    assert run_program("large_arrays", 2, "save_is_killed", old_file).status != 0
    assert len(list(old_file.parent.glob(".a.npy.*.part"))) == 1
