"""GlobalArray's accumulates, fetching operations, waits and lock."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.arrays import SPLITS, is_slow, settled, spread
from support.windows import WORLD, fails_with

from osc_rdma import GlobalArray

ARITHMETIC = np.add, np.multiply
ORDER = np.minimum, np.maximum
BITS = np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.logical_and, np.logical_or, np.logical_xor
UFUNCS = {
    **dict.fromkeys(["?", "i1", "u2", "i4", "u8"], ARITHMETIC + ORDER + BITS),
    **dict.fromkeys(["f4", "f8", "g"], ARITHMETIC + ORDER),
    **dict.fromkeys(["c8", "c16"], ARITHMETIC),
}


@pytest.mark.parametrize("dtype", UFUNCS)
def test_accumulate_equals_ufunc_at(dtype):
    rng = np.random.default_rng(0)
    expected = np.zeros((9, 2), dtype)
    with spread(expected, "uneven") as a:
        for turn, ufunc in enumerate(UFUNCS[dtype]):
            expected = rng.integers(4, size=expected.shape).astype(dtype)
            a.local[:] = expected[a.local_slice]
            a.sync()
            index, values = rng.integers(-9, 9, 12), rng.integers(4, size=(12, 2)).astype(dtype)
            ufunc.at(expected, index, values)
            if WORLD.rank == turn % WORLD.size:
                a.accumulate(index, values, ufunc)
            assert_array_equal(settled(a), expected[a.local_slice], err_msg=ufunc.__name__)


@pytest.mark.parametrize("split", SPLITS)
def test_all_ranks_accumulate_through_every_form_of_index(split):
    indices = [3, -1, np.s_[:], np.s_[1:6], np.s_[::-2], [], [6, 6, -1, 0], ([1, 1, 5], [2, 2, 0]), np.s_[[4, 4], 1:]]
    expected = np.zeros((7, 3), int)
    with spread(expected, split) as a:
        for index in indices:
            shape = expected[index].shape
            for values in (5, np.arange(shape[-1]), np.arange(np.prod(shape)).reshape(shape)):
                np.add.at(expected, index, WORLD.size * values)
                a.accumulate(index, values)
        assert_array_equal(settled(a), expected[a.local_slice])


@pytest.mark.parametrize("split", SPLITS)
def test_no_update_is_lost_among_many(split):
    rng = np.random.default_rng(1)
    rows, count = (200, 300) if is_slow() else (5000, 70_000)
    indices, values = rng.integers(rows, size=(WORLD.size, count)), rng.integers(100, size=(WORLD.size, count))
    with spread(np.zeros(rows, int), split) as a:
        a.accumulate(indices[WORLD.rank], values[WORLD.rank])
        a.accumulate(indices[WORLD.rank], 1, MPI.SUM)
        assert_array_equal(settled(a), np.bincount(indices.ravel(), values.ravel() + 1, rows)[a.local_slice])


def test_repeats_are_applied_in_order_across_chunks():
    index = np.arange(40_000) % 10_000
    with spread(np.zeros(10_000, int), "even") as a:
        if WORLD.rank == 0:
            old = a.fetch_op(index, np.arange(len(index)), MPI.REPLACE)
            assert_array_equal(old, np.append(np.zeros(10_000), np.arange(30_000)))
        assert_array_equal(settled(a), np.arange(30_000, 40_000)[a.local_slice])


@pytest.mark.parametrize("ufunc", ORDER)
def test_minimum_and_maximum_keep_a_nan(ufunc):
    expected, index, values = np.array([1.0, 2, 3, 4]), [0, 3, 3, 1], np.array([np.nan, np.nan, 7, 0])
    with spread(expected, "even") as a, np.errstate(invalid="ignore"):
        ufunc.at(expected, index, values)
        if WORLD.rank == 0:
            a.accumulate(index, values, ufunc)
        assert_array_equal(settled(a), expected[a.local_slice])


def test_fetch_op_hands_out_each_ticket_once():
    index = np.arange(30 if is_slow() else 3000) % 5
    with spread(np.zeros(5, np.int32), "uneven") as a:
        tickets = np.array(WORLD.allgather(a.fetch_op(index, 1)))
        each = WORLD.size * len(index) // 5
        for row in range(5):
            assert_array_equal(np.sort(tickets[:, index == row], axis=None), np.arange(each))
        assert_array_equal(a.fetch_op(np.s_[:], 0, MPI.NO_OP), [each] * 5)
        assert_array_equal(a.fetch_op([4, 0], 0, MPI.NO_OP), [each] * 2)
        assert type(a.fetch_op(-1, 0)) is np.int32
        assert a.fetch_op([], 1).shape == (0,)


@pytest.mark.parametrize("dtype", ["i1", "u4", "i8", "f8"])
@pytest.mark.parametrize("index", [np.s_[:], np.s_[[3, -1, 0]], np.s_[2], np.s_[1, 1]], ids=str)
def test_one_rank_wins_each_compare_swap(dtype, index):
    initial = (WORLD.size + np.arange(10)).reshape(5, 2).astype(dtype)  # no rank's number
    with spread(initial, "even") as a:
        olds = np.array(WORLD.allgather(a.compare_swap(index, initial[index], WORLD.rank)))
        won = olds == initial[index]
        assert_array_equal(won.sum(axis=0), 1)
        initial[index] = won.argmax(axis=0)
        assert_array_equal(np.where(won, initial[index], olds), np.broadcast_to(initial[index], olds.shape))
        assert_array_equal(settled(a), initial[a.local_slice])


def test_repeated_compare_swaps_see_each_other():
    with GlobalArray(4, int) as a:
        if WORLD.rank == 0:
            assert_array_equal(a.compare_swap([3, 0, 3, 3], [0, 9, 0, 5], [5, 6, 7, 8]), [0, 0, 5, 5])
        assert_array_equal(settled(a), np.array([0, 0, 0, 8])[a.local_slice])


def test_undefined_operations_are_refused():
    with GlobalArray(4, int) as integers, GlobalArray(4, complex) as numbers, GlobalArray(4, ">i4") as swapped:
        for use, text in [
            (lambda: integers.accumulate([0], 1, np.divide), "op must be"),
            (lambda: integers.accumulate([0], 1, MPI.OP_NULL), "op must be"),
            (lambda: integers.accumulate([0], 1, MPI.MINLOC), "MINLOC is not defined"),
            (lambda: integers.accumulate([0], 1, MPI.NO_OP), "for fetch_op"),
            (lambda: integers.accumulate([0], 1.5), "same_kind"),
            (lambda: integers.compare_swap([0], 0.5, 1), "same_kind"),
            (lambda: numbers.fetch_op([0], 1, np.bitwise_or), "BOR is not defined on arrays of complex128"),
            (lambda: numbers.compare_swap([0], 0, 1), "not complex128"),
            (lambda: swapped.accumulate([0], 1), "not defined on arrays of >i4"),
        ]:
            with pytest.raises(TypeError, match=text):
                use()
        assert_array_equal([settled(each) for each in (integers, numbers, swapped)], 0)


def test_wait_until_passes_a_token_round_the_ranks():
    with GlobalArray(WORLD.size, int) as a:
        for lap in range(1, 4):
            if WORLD.rank:
                assert a.wait_until(WORLD.rank, lambda value, lap=lap: value >= lap) == lap
            a[(WORLD.rank + 1) % WORLD.size] = lap
            if not WORLD.rank:
                assert_array_equal(a.wait_until(np.s_[:], lambda values, lap=lap: values == lap), lap)


def test_wait_until_returns_a_zero_and_gives_up_in_time():
    with GlobalArray(1, int) as a:
        assert a.wait_until(0, lambda value: value == 0) == 0
        with pytest.raises(TimeoutError, match="not true of 0"):
            a.wait_until(0, lambda value: value > 0, timeout=0.01)


def test_the_lock_keeps_ranks_and_threads_apart():
    turns = 3 if is_slow() else 100

    def count(_):
        for _ in range(turns):
            with a.lock(), a.lock():
                a[-1] += 1
                a.accumulate(0, 1)
            a.accumulate(0, 1)

    with GlobalArray(2 * WORLD.size, int) as a:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(count, range(2)))
        a.sync()
        assert_array_equal(a[[0, -1]], [4 * turns * WORLD.size, 2 * turns * WORLD.size])


def test_an_error_releases_the_lock():
    with GlobalArray(1, int) as a:
        with pytest.raises(IndexError), a.lock():
            a[1] = 1
        with a.lock():
            a[0] += 1
        a.sync()
        assert a[0] == WORLD.size


def test_freeing_a_locked_array_fails_on_all_ranks():
    with GlobalArray(1, int) as a:
        if WORLD.rank == 0:
            with a.lock(), fails_with(MPI.ERR_RMA_SYNC):
                a.free()
        else:
            with fails_with(MPI.ERR_RMA_SYNC, "rank 0"):
                a.free()
        assert a[0] == 0


FORMS = {
    "int": lambda value: (0, value),
    "scalar": lambda value: (0, np.int64(value)),
    "list": lambda value: ([0], [np.array(value)]),
    "array": lambda value: ([0], np.array([value])),
    "other index": lambda value: ((None, [0]), np.array([value])),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_an_operand_that_would_wrap_is_refused(form):
    for dtype, op, value in [
        ("i4", np.minimum, 2**63 - 1),
        ("u1", np.maximum, -1),
        ("u8", np.minimum, -1),
        ("i1", np.logical_and, 256),
        ("i2", MPI.REPLACE, 1 << 15),
        ("?", np.bitwise_and, 2),
        ("?", np.add, -1),
    ]:
        with GlobalArray.from_local(np.ones(1, dtype)) as a:
            index, operand = form(value)
            for update in (a.accumulate, a.fetch_op, a.accumulate_async):
                with pytest.raises(OverflowError, match=f"{value} is out of bounds"):
                    update(index, operand, op)
            for expected, new in ((operand, 0), (1, operand)):
                with pytest.raises(OverflowError, match=f"{value} is out of bounds"):
                    a.compare_swap(index, expected, new)
            assert settled(a) == 1


@pytest.mark.parametrize(
    ("dtype", "op"),
    [*(("u1", op) for op in (np.add, np.multiply, np.bitwise_and, np.bitwise_xor)), ("?", np.logical_xor)],
)
def test_wider_operands_give_numpys_result_where_wrapping_is_harmless(dtype, op):
    values, expected = np.array([-1, 259, 2**40 + 7]), np.full(3, 77).astype(dtype)
    with GlobalArray.from_local(expected) as a:
        a.accumulate(3 * WORLD.rank + np.arange(3), values, op)
        op.at(expected, np.arange(3), values)
        assert_array_equal(settled(a), expected)


def test_operands_of_any_size_or_in_another_array_are_checked():
    with GlobalArray.from_local(np.ones(1, "i1")) as a, GlobalArray.from_local(np.full(1, 300)) as wide:
        for operand in (1 << 70, wide):
            with pytest.raises(OverflowError):
                a.accumulate(slice(None), operand, np.minimum)
        assert settled(a) == 1


@pytest.mark.parametrize("dtype", ["i1", "u2", "f4", "c16"])
def test_subtraction_is_numpys(dtype):
    expected = np.zeros(3, dtype)
    with GlobalArray(3, dtype, MPI.COMM_SELF) as a:
        for index, values in [(0, 1), (1, 0), (2, np.int8(5)), ([0, 0], np.array([1, 2], dtype)), ((..., [1]), 127)]:
            given = np.copy(values)
            a.accumulate(index, values, np.subtract)
            np.subtract.at(expected, index, given.astype(dtype))
            assert_array_equal(values, given)
        assert_array_equal(a.fetch_op(..., 1, np.subtract), expected, strict=True)
        assert_array_equal(a.local, expected - 1)
    with GlobalArray(1, bool, MPI.COMM_SELF) as a, pytest.raises(TypeError, match="booleans"):
        a.accumulate(0, True, np.subtract)


def test_row_locks_keep_out_each_other_and_the_whole_lock():
    turns = 2 if is_slow() else 10
    indices = [(-1, 0), [69, 3, 69], slice(60, None), None]  # all have the last row

    def count(thread):
        for turn in range(turns):
            with a.lock(indices[(thread + turn + WORLD.rank) % len(indices)]), a.lock(69):
                a[69] = a[69] + 1

    with GlobalArray((70, 2), int, grid=(0, 0)) as a:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(count, range(2)))
        a.sync()
        assert a[69].tolist() == [2 * turns * WORLD.size] * 2


def test_different_rows_are_locked_at_once_and_an_error_releases_them():
    with GlobalArray(8 * WORLD.size) as a:
        with pytest.raises(IndexError), a.lock(WORLD.rank):
            WORLD.Barrier()
            with fails_with(MPI.ERR_RMA_SYNC, "lock is held"):
                a.free()
            a.lock(len(a)).__enter__()
        with a.lock(...), a.lock([]):
            pass


@pytest.mark.parametrize("rows", [200, 600_001])  # in blocks of the latter, neighbours share a bit
def test_a_slice_locks_the_same_rows_as_their_numbers(rows):
    def taken(index):
        a.sync()
        with a.lock(index if WORLD.rank == 0 else []):
            a.sync()
            table = bytes(memoryview(a._domain.memory.view)[a.local.nbytes : -8])
            a.sync()
        return table

    with GlobalArray(rows * WORLD.size, "u1") as a:
        for stretch in (slice(0), slice(63, 65), slice(rows - 130, rows + 129), slice(-1, None)):
            numbers = np.arange(*stretch.indices(len(a)))
            assert (table := taken(stretch)) == taken(numbers[::-1])
            assert any(table) == (WORLD.rank in a.owner(numbers))
