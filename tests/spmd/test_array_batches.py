"""`GlobalArray.batch`, against NumPy."""

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.arrays import is_slow, settled
from support.windows import WORLD

from osc_rdma import GlobalArray

S = np.s_
OPS = None, np.add, np.subtract, np.maximum
INDICES = [(3, 2), (-1, 0), 4, [0, 5, 0], ([1, 1], [2, 2]), S[1:5], S[:, 1], S[..., 0], S[::-1, ::-1], S[2, ::-1]]


@pytest.mark.parametrize("options", [{}, {"grid": (1, 0), "ghosts": 1}], ids=str)
def test_random_writes_keep_their_order_and_reads_see_them(options):
    random, expected, turns = np.random.default_rng(0), np.zeros((6, 3)), 15 if is_slow() else 150
    with GlobalArray((6, 3), **options) as a:
        reads = [lambda: a[:], lambda: a.fetch_op(..., 0), lambda: a.take_async(...).wait(), lambda: a.reader()[:]]
        with a.batch():
            for turn in range(0 if WORLD.rank else turns):
                index, op = INDICES[random.integers(len(INDICES))], OPS[turn % 7 % 4]
                for _ in range(random.integers(1, 4)):
                    values = random.integers(-9, 9, np.shape(expected[index])) * 1.0
                    if op is None:
                        a[index] = expected[index] = values
                    else:
                        a.accumulate(index, values, op)
                        op.at(expected, index, values)
                    np.asarray(values)[...] = np.nan  # a batch has its own copy
                if random.random() < 0.2:
                    assert_array_equal(reads[random.integers(len(reads))](), expected)
        assert_array_equal(settled(a), WORLD.bcast(expected)[a.local_slices])


def operations(a):
    return sum(each["operations"] for each in a.stats().values())


@pytest.mark.unchecked("the checker sees each write by itself")
def test_rows_travel_together_and_are_complete_at_the_end_of_a_batch():
    with GlobalArray((WORLD.size, 3), "S5") as a:
        before = operations(a)
        with a.batch():
            for turn in range(200):
                a[(WORLD.rank + 1) % WORLD.size] = str(turn)
        assert operations(a) - before < 20
        WORLD.Barrier()
        assert a.local.tolist() == [[b"199"] * 3]


def test_more_than_the_buffer_holds():
    with GlobalArray((4, 1000), int) as a:
        with a.batch(), a.batch():
            for _ in range(2 if is_slow() else 150):
                a.accumulate([0, 3], 1)
        assert (settled(a) == np.outer([1, 0, 0, 1], [(2 if is_slow() else 150) * WORLD.size])[a.local_slice]).all()


def test_a_lock_a_sync_and_local_first_complete_a_batchs_writes():
    with GlobalArray((WORLD.size, 2), int) as a, a.batch():
        for index in (None, 0):
            with a.lock(index):
                a[0] = a[0] + 1
        a.sync()
        assert a[0, 0] == 2 * WORLD.size
        a.sync()
        a[WORLD.rank] = 7
        assert a.local.tolist() == [[7, 7]]
        a.sync()
        a[(WORLD.rank + 1) % WORLD.size] = 8
        a.sync()
        assert a.local.tolist() == [[8, 8]]


def test_a_mistake_raises_at_once_and_the_writes_before_it_stay():
    with GlobalArray((2, 2), "u1", MPI.COMM_SELF) as a:
        with pytest.raises(IndexError), a.batch():
            a[0] = 1
            with pytest.raises(OverflowError):
                a.accumulate(0, 256)
            a[[1, 2]] = 1
        assert a.local.tolist() == [[1, 1], [0, 0]]
