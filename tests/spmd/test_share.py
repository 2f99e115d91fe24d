"""share and shared_zeros."""

import contextlib
import dataclasses
import json
import pickle
import tempfile
import threading

import numpy as np
import pytest
from mpi4py import MPI
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal
from support.nested import assert_equal
from support.process import is_shared
from support.windows import WORLD, fails_with, host_comm

import osc_rdma

LAST = WORLD.size - 1
GRID = np.arange(24.0).reshape(4, 6)
ARRAYS = {
    "plain": GRID,
    "fortran": GRID.T,
    "strided": GRID[::-2, 1::2],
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
def test_arrays_arrive_as_views_of_shared_memory(root):
    table = osc_rdma.share(Table("t", [ARRAYS, (GRID, 3)]) if WORLD.rank == root else None, WORLD, root)
    assert (table.name, table.parts[1][1]) == ("t", 3)
    assert table.parts[1][0] is table.parts[0]["plain"]
    for name, given in ARRAYS.items():
        array = table.parts[0][name]
        assert_array_equal(array, given, name, strict=True)
        assert type(array) is type(given)
        assert is_shared(array.ctypes.data) and array.flags.aligned and array.flags.writeable, name
    assert table.parts[0]["plain"].dtype is GRID.dtype  # or else NumPy takes slow paths
    assert table.parts[0]["fortran"].flags.f_contiguous
    assert_array_equal(table.parts[0]["masked"].mask, GRID > 20)


def test_views_of_one_array_stay_views_of_one():
    given = {"whole": GRID, "row": GRID[1], "turned": GRID[::-1, ::2].T, "windows": sliding_window_view(GRID, 2, 1)}
    got = osc_rdma.share(given | {"repeated": np.broadcast_to(GRID[1], (5, 6))})
    assert_equal({name: got[name] for name in given}, given)
    got["whole"][1, 2] = -1
    assert [got["row"][2], got["turned"][1, 2], *got["windows"][1, [1, 2], [1, 0]], *got["repeated"][:, 2]] == [-1] * 9
    assert [each.flags.writeable for each in got.values()] == [True, True, True, False, False]


def test_neither_repeats_nor_wide_gaps_take_memory():
    column = np.arange(10_000.0).reshape(100, 100)[:, 1]
    given = [np.broadcast_to(column[:, None], (1 << 40, 100, 3)), column, column.base[:100]]
    repeated, *others = osc_rdma.share(given)
    assert (repeated.shape, repeated.strides, repeated.flags.writeable) == (given[0].shape, (0, 8, 0), False)
    assert_equal([repeated[-1, :, 2], *others], [column, *given[1:]])
    assert max(abs(each.ctypes.data - repeated.ctypes.data) for each in others) < 2000


class Tagged(np.ndarray):
    """It pickles as NumPy's manual advises."""

    def __reduce__(self):
        make, arguments, state = super().__reduce__()
        return make, arguments, (*state, self.tag)

    def __setstate__(self, state):
        np.ndarray.__setstate__(self, state[:-1])
        self.tag, self.lock = state[-1], threading.Lock()


class Summed(Tagged):
    def __setstate__(self, state):
        super().__setstate__(state)
        self.tag = float(np.asarray(self).sum())


class Negated(Tagged):
    def __setstate__(self, state):
        super().__setstate__(state)
        np.negative(np.asarray(self), out=np.asarray(self))


@pytest.mark.parametrize("kind", [Tagged, Summed, Negated])
def test_a_subclass_arrives_as_its_own_pickling_makes_it_and_shared_unless_that_needs_the_elements(kind):
    given = GRID.T.view(kind)
    given.tag = "metres"
    got, expected = osc_rdma.share(given), WORLD.bcast(given)
    assert_equal([got, got.tag], [expected, expected.tag])
    assert (is_shared(got.ctypes.data), got.lock.locked()) == (kind is Tagged, False)


class Readings(np.ma.MaskedArray):
    pass


def test_a_subclass_of_a_masked_array_is_shared():
    got = osc_rdma.share(Readings([1, 2], [0, 1], fill_value=7))
    assert (type(got), got.filled().tolist(), is_shared(got.ctypes.data)) == (Readings, [1, 7], True)


@pytest.mark.parametrize("name", ["plain", "fortran", "no axes", "swapped", "large"])
def test_an_array_is_shared_from_a_file_or_from_slices(name):
    given = ARRAYS[name]
    with tempfile.NamedTemporaryFile(suffix=".npy") as file:
        np.save(file.name, given)
        arrays = [osc_rdma.share_array(source) for source in (WORLD.bcast(file.name), given)]
    for array in arrays:
        assert_array_equal(array, given.astype(given.dtype.newbyteorder("=")), strict=True)
        assert is_shared(array.ctypes.data) and array.flags.fnc == given.flags.fnc
        array[...] = WORLD.rank
        WORLD.Barrier()
        assert (array == WORLD.rank).all()


def test_the_ranks_of_a_host_read_each_row_once():
    class Rows:
        shape, dtype = (40, 3), int

        def __getitem__(self, index):
            read.extend(range(40)[index[0]])
            return np.arange(120).reshape(self.shape)[index]

    read = []
    assert osc_rdma.share_array(Rows()).ravel().tolist() == list(range(120))
    assert host_comm().allreduce(read) == list(range(40))
    assert osc_rdma.share_array(np.zeros((0, 2))).shape == (0, 2)


def test_a_write_stays_with_its_rank():
    counts = osc_rdma.share(np.zeros(1 << 20))
    np.add.at(counts, [WORLD.rank] * 2, 1)
    counts[-1] = WORLD.rank + 1
    WORLD.Barrier()
    assert (np.flatnonzero(counts[:-1]).tolist(), counts[WORLD.rank], counts[-1]) == ([WORLD.rank], 2, WORLD.rank + 1)


def test_a_window_on_a_shared_array_has_its_ranks_own_values():
    values, seen = osc_rdma.share(np.zeros(1 << 20)), np.zeros(1)
    values[0] = WORLD.rank + 1
    win = osc_rdma.Win.Create(values, comm=WORLD)
    win.Fence()
    win.Get(seen, LAST)
    win.Fence()
    win.Free()
    assert seen == WORLD.size


@pytest.mark.parametrize("dtype", ["u1", "i2", "f2", "f8", "U2", [("a", "u1"), ("b", "f4")]], ids=str)
@pytest.mark.parametrize("has_own", [False, True], ids=["default", "own"])
def test_a_masked_array_keeps_its_fill_value(dtype, has_own):
    data = np.arange(3).astype(dtype)
    given = np.ma.array(data, mask=[0, 1, 0], fill_value=data[2] if has_own else None, hard_mask=True)
    fill = given.fill_value
    got = osc_rdma.share(given)
    assert (got.tolist(), got.fill_value, got.hardmask) == (given.tolist(), fill, True)


def test_masked_arrays_that_had_one_mask_arrive_apart():
    given = np.ma.array([1, 2], mask=[0, 0], fill_value=9)
    first, second = osc_rdma.share([given, np.ma.array([3, 4], mask=given.mask, fill_value=given._fill_value)])
    first[0], first.fill_value = np.ma.masked, 7
    assert (second.tolist(), second.fill_value) == ([3, 4], 9)


@contextlib.contextmanager
def pickling_by(dumps, loads):
    MPI.pickle.__init__(dumps, loads)
    try:
        yield
    finally:
        MPI.pickle.__init__()


def test_the_programs_pickler_need_not_be_a_pickle():
    with pickling_by(lambda obj: json.dumps(obj).encode(), lambda data: json.loads(bytes(data))):
        assert osc_rdma.share((1, WORLD.rank)) == WORLD.bcast((1, WORLD.rank)) == [1, 0]


def test_whatever_else_pickles_arrives_as_by_bcast():
    given = [None, np.zeros((0, 2)), np.array([{}, "x"], object), bytearray(b"abc"), pickle.PickleBuffer(b"raw")]
    nothing, empty, objects, mutable, raw = osc_rdma.share(given)
    assert (nothing, empty.shape, objects.tolist(), mutable, raw) == (None, (0, 2), [{}, "x"], b"abc", b"raw")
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
        osc_rdma.share_array(np.broadcast_to(0.0, 1 << 50))
    with fails_with(MPI.ERR_NO_SUCH_FILE, "missing.npy"):
        osc_rdma.share_array("missing.npy")
    with fails_with(MPI.ERR_COMM):
        osc_rdma.share(1, MPI.Intracomm())


@pytest.mark.skipif(WORLD.size < 2, reason="needs ranks that disagree")
def test_ranks_must_agree():
    with pytest.raises(ValueError, match="the root must be the same"):
        osc_rdma.share(1, root=WORLD.rank)
    with pytest.raises(ValueError, match="the shape and dtype must be the same"):
        osc_rdma.shared_zeros(WORLD.rank)
