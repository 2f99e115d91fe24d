"""GlobalArray's `reduce`, and NumPy's functions on an array, against NumPy."""

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_allclose, assert_array_equal
from support.arrays import SPLITS, spread
from support.windows import WORLD

from osc_rdma import GlobalArray
from osc_rdma._data.array import functions

CUBE = np.random.default_rng(0).integers(-99, 100, (5, 3, 4), np.int8)


def assert_same(found, expected):
    assert type(found) is type(expected)
    assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("layout", [*SPLITS[1:], (0, 0), (1, 0, 0)], ids=str)
def test_reduce_gives_all_ranks_numpys_result(layout):
    with spread(CUBE, layout) if layout in SPLITS else GlobalArray.from_array(CUBE, grid=layout, ghosts=1) as a:
        for op, axis in [(np.add, None), (np.add, 0), (np.maximum, -2), (np.logical_xor, (0, 2)), (np.minimum, ())]:
            assert_same(a.reduce(op, axis), op.reduce(CUBE, axis))
        assert_same(a.reduce(MPI.MIN), CUBE.min())


@pytest.mark.parametrize("whole", [np.array([1, np.nan, 2]), np.array([3, 1, 2], "M8[s]"), np.ones((2, 0))], ids=str)
def test_reduce_of_nans_dates_and_nothing(whole):
    with GlobalArray.from_array(whole) as a:
        assert_same(a.reduce(np.minimum, 0), whole.min(0))


def test_reduce_refuses_on_all_ranks():
    with GlobalArray((3, 0)) as a:
        for arguments, error, text in [
            ((np.subtract,), ValueError, "not reorderable"),
            ((np.minimum,), ValueError, "no identity"),
            ((np.add, 2), np.exceptions.AxisError, "axis 2"),
            ((MPI.REPLACE,), TypeError, "REPLACE"),
        ]:
            with pytest.raises(error if WORLD.rank == 0 else MPI.Exception, match=text):
                a.reduce(*arguments if WORLD.rank == 0 else [np.add])
        if WORLD.size > 1:
            with pytest.raises(ValueError, match="must be the same on all ranks"):
                a.reduce(np.add, WORLD.rank % 2)


CALLS = [
    np.sum,
    lambda a: np.sum(a, (0, 2), "i2", keepdims=True, initial=5, where=CUBE > 0),
    lambda a: np.sum(a=a, axis=0, out=np.zeros((3, 4))),
    lambda a: np.min(a, 1),
    lambda a: np.max(a, initial=-100, where=CUBE < 0),
    lambda a: np.mean(a, -1),
    lambda a: np.mean(a, where=CUBE[0] > 0),
    lambda a: np.all(a, 0),
    lambda a: np.take(a, [[1, -1], [17, 0]]),
    lambda a: np.take(a, 7),
    lambda a: np.take(a, [], 0),
    lambda a: np.take(a, [5, -7], 1, mode="wrap"),
    lambda a: np.take(a, 9, -1, mode="clip"),
    lambda a: np.concatenate([CUBE, a]),
    np.shape,
]


def test_one_rank_gets_numpys_result_from_slabs(monkeypatch):
    monkeypatch.setattr(functions, "SLAB_BYTES", 56)
    with GlobalArray.from_array(CUBE, grid=(0, 0)) as a:
        for call in CALLS if WORLD.rank == 0 else ():
            assert_same(call(a), call(CUBE))
        with pytest.raises(IndexError, match="index 60 is out of bounds"):
            np.take(a, [0, 60])


def test_narrow_floats_add_up_over_many_slabs(monkeypatch):
    monkeypatch.setattr(functions, "SLAB_BYTES", 4)
    whole = np.array([2**24, *[1] * 40], "f4")
    with GlobalArray.from_array(whole, MPI.COMM_SELF) as a:
        assert_same(np.sum(a), np.float32(2**24 + 40))
        assert_allclose(np.mean(a), whole.mean(dtype="f8"), 1e-7)
