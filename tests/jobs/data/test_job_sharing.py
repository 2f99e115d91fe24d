"""One copy for each host: of any library's arrays, of any size, and only while it is used."""

import pytest
from support.launch import assert_finished, needs_torch, run_program


def test_the_arrays_of_scipy_and_pandas_are_shared(shared):
    assert_finished(shared.run_program("sharing", 2, "scipy_and_pandas"))


@needs_torch
def test_tensors_are_shared():
    assert_finished(run_program("sharing", 2, "tensors"))


def test_the_programs_pickler_takes_functions_and_leaves_large_arrays_shared(shared):
    pytest.importorskip("numba")
    assert_finished(shared.run_program("sharing", 2, "own_pickler"))


def test_an_array_is_read_from_npy_hdf5_and_zarr_in_slabs(shared):
    assert_finished(shared.run_program("sharing", 2, "from_other_formats"))


@pytest.mark.alone
def test_memory_returns_with_the_last_view_on_the_host():
    assert_finished(run_program("sharing", 3, "returned"))


def test_no_communicator_is_left_behind():
    assert_finished(run_program("sharing", 1, "no_communicator_leaks"))


def test_an_object_over_2_gib_is_shared_across_hosts_with_no_private_copy():
    assert_finished(run_program("sharing", 2, "over_2_gib", two_hosts=()))


def test_a_shortage_on_one_host_raises_on_all():
    assert_finished(run_program("sharing", 2, "shortage", two_hosts=()))


@pytest.mark.parametrize(("ranks", "kind"), [(2, "arrays"), pytest.param(1, "tensors", marks=needs_torch)])
def test_a_spawned_worker_maps_what_it_is_handed_with_its_ranks_writes(ranks, kind):
    assert_finished(run_program("handed_arrays", ranks, kind))


def test_only_a_rank_hands_out_mappings_and_only_to_its_workers():
    assert_finished(run_program("handed_arrays", 1, "beyond_workers"))


def test_unread_messages_hold_no_descriptors_and_outlast_the_main_program():
    outcome = run_program("handed_arrays", 1, "unread")
    assert (outcome.status, outcome.reports("the worker has read")) == (0, ["30"])
