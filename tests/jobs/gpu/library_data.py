"""`Store` and `share` with the arrays of the library in `LIBRARY`. pytest runs this on all ranks."""

import gc
import os
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.libraries import IS_ON_GPU, LIKE, NAME, given, seen
from support.windows import WORLD

from osc_rdma import Store, share

imitated = pytest.mark.skipif(NAME != "imitation", reason="only the imitation lets a test at its streams and memory")
on_gpu = pytest.mark.skipif(not IS_ON_GPU, reason="it is about GPUs")
if NAME == "imitation":
    from support import gpu

RANK, SIZE = WORLD.rank, WORLD.size


def sample(number):
    """Some are empty, and one is longer than a block of threads copies."""
    rows = 9000 if number == 3 else number % 5
    points = np.arange(3 * rows, dtype="f4").reshape(rows, 3) + number
    return {"points": points, "odd": np.full(number % 7, number, "u1"), "label": number, "name": f"sample {number}"}


def stored():
    return Store.from_local(map(sample, range(10 * RANK, 10 * RANK + 10)))


def assert_is_batch(batch, store, ids):
    expected = store.take(ids)
    for field in ("points", "odd", "label"):
        for found, wanted in zip(batch[field], expected[field], strict=True):
            assert_array_equal(seen(found), wanted, strict=True)
    assert_array_equal(seen(batch["label"].values), ids)
    assert batch["name"] == [f"sample {number}" for number in ids]


@pytest.mark.parametrize("count", [0, 1, 200])
def test_a_batch_arrives_in_arrays_of_the_library(count):
    ids = np.random.default_rng(RANK).integers(10 * SIZE, size=count)
    with stored() as store:
        assert_is_batch(store.take(ids, like=LIKE), store, ids)
        batch = store.take(given(ids), like=LIKE)
        assert_is_batch(batch, store, ids)
    assert_array_equal(seen(batch["label"].values), ids)


def test_mistakes_in_a_batch_are_named():
    with stored() as store:
        with pytest.raises(IndexError):
            store.take([0, 10 * SIZE], like=LIKE)
        with pytest.raises(TypeError, match="like must be"):
            store.take([0], like="cuda")
    with pytest.raises(MPI.Exception, match="freed"):
        store.take([0], like=LIKE)


@imitated
def test_a_batch_is_one_launch_that_reads_the_hosts_samples_in_place():
    ids = np.arange(10 * SIZE)
    with stored() as store, gpu.Stream() as stream:
        store.take(ids, like=LIKE)  # pins the pages
        stream.synchronize()
        before = gpu.stand_in("launches")
        with stream.held():
            batch = store.take(ids, like=LIKE)
            assert gpu.stand_in("launches") == before + 1
        assert_is_batch(batch, store, ids)


@imitated
def test_a_store_is_freed_only_after_the_kernels_that_read_it():
    with stored() as store:
        store.take([0], like=LIKE)
        gpu.current_stream().sleep()
        points = store.take([3], like=LIKE)["points"].values
    assert_array_equal(seen(points), sample(3)["points"])


def weights():
    tied = given(np.arange(600, dtype="f4").reshape(20, 30))
    return {"in": tied, "out": tied, "turned": tied.T, "bias": given(np.arange(5, dtype="i1")), "none": given([])}


def assert_are_weights(found):
    for name, wanted in weights().items():
        assert_array_equal(seen(found[name]), seen(wanted), strict=True)
    assert found["in"] is found["out"]


@pytest.mark.parametrize("root", {0, SIZE - 1})
@pytest.mark.parametrize("is_shared", [False, True])
def test_an_objects_arrays_arrive_beside_those_of_the_host(root, is_shared):
    found, table = share((weights(), np.arange(9)) if RANK == root else None, root=root, gpu=is_shared)
    assert_are_weights(found)
    assert_array_equal(table, np.arange(9))


@on_gpu
def test_without_the_argument_each_rank_may_write_its_own_copy():
    bias = share(weights() if RANK == 0 else None)["bias"]
    bias[...] = RANK
    seen(bias)
    WORLD.Barrier()
    assert (seen(bias) == RANK).all()


@imitated
def test_gpu_arrays_exist_once_a_device_and_go_with_their_last_view():
    def blocks():
        gc.collect()
        seen(LIKE)
        return gpu.stand_in("blocks", ~(1 << 3))  # all but pinned ones, which are kept for later

    def file_of(array):
        """The stand-in keeps each allocation in a file."""
        for span, _, _, _, inode, *_ in map(str.split, Path("/proc/self/maps").read_text().splitlines()):
            if array._values.ctypes.data in range(*(int(end, 16) for end in span.split("-"))):
                return inode

    source = weights() if RANK == 0 else None
    before, found = blocks(), share(source, gpu=True)
    assert len(set(WORLD.allgather(file_of(found["in"])))) == min(SIZE, len(os.environ["STAND_IN_DEVICES"]))
    if RANK == 0:  # which made the copy that a later rank maps
        found = None
    WORLD.Barrier()
    assert RANK == 0 or (seen(found["bias"]) == np.arange(5)).all()
    found = None
    assert blocks() == before


def test_ranks_must_agree_on_the_argument():
    with pytest.raises(ValueError, match="gpu must be the same"):
        share(weights() if RANK == 0 else None, gpu=RANK == 0)
