"""share and shared_zeros."""

import dataclasses
import pickle
import threading

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.process import is_shared
from support.windows import WORLD, fails_with, host_comm

import osc_rdma

LAST = WORLD.size - 1
GRID = np.arange(24.0).reshape(4, 6)
ARRAYS = {
    "plain": GRID,
    "fortran": GRID.T,
    "strided": GRID[::-2, 1::2],
    "broadcast": np.broadcast_to(GRID[0], (3, 6)),
    "no axes": np.array(5),
    "swapped": GRID.astype(">i2"),
    "dates": np.arange(3).astype("M8[D]"),
    "text": np.array(["a", "bcd"]),
    "records": np.rec.fromarrays([[1, 2], [0.5, 1.5]], names="a,b"),
    "masked": np.ma.masked_greater(GRID, 20),
    "large": np.arange(700_001),
}


@dataclasses.dataclass
class Table:
    name: str
    parts: list


@pytest.mark.parametrize("root", {0, LAST})
def test_arrays_arrive_as_read_only_views_of_shared_memory(root):
    table = osc_rdma.share(Table("t", [ARRAYS, (GRID, 3)]) if WORLD.rank == root else None, WORLD, root)
    assert (table.name, table.parts[1][1]) == ("t", 3)
    assert table.parts[1][0] is table.parts[0]["plain"]
    for name, given in ARRAYS.items():
        array = table.parts[0][name]
        assert_array_equal(array, given, name, strict=True)
        assert type(array) is type(given)
        assert is_shared(array.ctypes.data) and array.flags.aligned, name
        with pytest.raises(ValueError, match="WRITEABLE"):
            array.flags.writeable = True
    assert table.parts[0]["plain"].dtype is GRID.dtype  # or else NumPy takes slow paths
    assert table.parts[0]["fortran"].flags.f_contiguous
    assert_array_equal(table.parts[0]["masked"].mask, GRID > 20)


def test_whatever_else_pickles_arrives_as_by_bcast():
    given = [None, np.zeros((0, 2)), np.array([{}, "x"], object), bytearray(b"abc"), pickle.PickleBuffer(b"raw")]
    nothing, empty, objects, mutable, raw = osc_rdma.share(given)
    assert (nothing, empty.shape, objects.tolist(), mutable, bytes(raw)) == (None, (0, 2), [{}, "x"], b"abc", b"raw")
    assert osc_rdma.share(WORLD.rank, root=LAST) == LAST


def test_the_roots_arrays_stay_its_own():
    given = np.zeros(4)
    shared = osc_rdma.share(given)
    given[:] = 1
    assert not shared.any()


@pytest.mark.parametrize("shape", [0, (), (3, 5), 1_000_001])
def test_the_ranks_of_a_host_write_the_same_zeros(shape):
    host = host_comm()
    array = osc_rdma.shared_zeros(shape, "i4")
    assert_array_equal(array, np.zeros(shape, "i4"), strict=True)
    host.Barrier()
    array.reshape(-1)[host.rank :: host.size] = WORLD.rank
    ranks = host.allgather(WORLD.rank)
    assert_array_equal(array.reshape(-1), np.resize(ranks, array.size))


def test_the_result_outlives_its_communicator():
    half = WORLD.Split(WORLD.rank % 2)
    shared = osc_rdma.share(np.full(3, WORLD.rank), half)
    half.Free()
    assert shared.tolist() == [WORLD.rank % 2] * 3


class Unloadable:
    def __reduce__(self):
        return refuse_on_last_rank, ()


def refuse_on_last_rank():
    if WORLD.rank == LAST:
        raise ValueError("not here")


def test_an_error_on_one_rank_raises_on_all():
    for failing, error, text, call in [
        (0, TypeError, "cannot pickle", lambda: osc_rdma.share([GRID, threading.Lock()])),
        (LAST, ValueError, "not here", lambda: osc_rdma.share(Unloadable())),
        (LAST, MPI.Exception, "the root -1", lambda: osc_rdma.share(1, root=-(WORLD.rank == LAST))),
        (LAST, TypeError, "objects", lambda: osc_rdma.shared_zeros(1, object if WORLD.rank == LAST else int)),
        (LAST, ValueError, "negative", lambda: osc_rdma.shared_zeros(-(WORLD.rank == LAST))),
    ]:
        with pytest.raises(error if WORLD.rank == failing else MPI.Exception, match=text):
            call()
    with fails_with(MPI.ERR_NO_MEM, "are available"):
        osc_rdma.share(np.broadcast_to(0.0, 1 << 50))
    with fails_with(MPI.ERR_COMM):
        osc_rdma.share(1, MPI.Intracomm())


@pytest.mark.skipif(WORLD.size < 2, reason="needs ranks that disagree")
def test_ranks_must_agree():
    with pytest.raises(ValueError, match="the root must be the same"):
        osc_rdma.share(1, root=WORLD.rank)
    with pytest.raises(ValueError, match="the shape and dtype must be the same"):
        osc_rdma.shared_zeros(WORLD.rank)
