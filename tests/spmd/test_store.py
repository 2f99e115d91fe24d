"""Store against the samples that went in."""

import collections
import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.arrays import is_slow
from support.samples import KINDS, assert_joined, assert_same, graph
from support.windows import WORLD, fails_with

from osc_rdma import Store
from osc_rdma._core import connect

COUNT = 120
OWNERS = {"all": range(WORLD.size), "last": [WORLD.size - 1], "even": range(0, WORLD.size, 2)}


def spread(sample=graph, owners=OWNERS["all"]):
    shards = dict(zip(owners, np.array_split(np.arange(COUNT), len(owners)), strict=True))
    return Store.from_local((sample(int(number)) for number in shards.get(WORLD.rank, [])), WORLD)


@pytest.mark.parametrize("owners", OWNERS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_way_to_read_gives_the_samples(kind, owners):
    sample, ids = KINDS[kind], np.random.default_rng(WORLD.rank).integers(-COUNT, COUNT, 40 if is_slow() else 700)
    expected = [sample(int(number) % COUNT) for number in ids]
    with spread(sample, OWNERS[owners]) as store:
        assert len(store) == COUNT
        for number in (0, 49, -1, np.int8(60)):
            assert_same(store[number], sample(int(number) % COUNT))
        for got, wanted in zip(store.__getitems__(ids[:30].tolist()), expected[:30], strict=True):
            assert_same(got, wanted)
        pending = store.take_async(ids)
        assert_joined(store.take(ids.astype("i2")[::-1]), expected[::-1])
        assert_joined(pending.wait(), expected)


@pytest.mark.parametrize(("kind", "transfers"), [("dict", 2), ("fixed", 1)])
def test_a_batch_is_one_transfer_or_two_for_each_owner(kind, transfers):
    with spread(KINDS[kind]) as store:
        store.take([number for number in range(COUNT) if number % 50 != 49])
        sent = sum(each["operations"] for each in connect.statistics(store._owners._relay._domain).values())
        assert sent in {transfers * owners for owners in range(WORLD.size + 1)}  # those that are not mapped


def test_an_empty_batch_has_the_fields_form():
    with spread() as store:
        assert store.__getitems__([]) == []
        values, offsets = store.take([])["nodes"]
        assert (values.shape, values.dtype, offsets.tolist()) == ((0, 3), "f4", [0])
        assert repr(store) == "<Store of 120 samples {'nodes': float32[n, 3], 'edges': uint8[n], 'label': int64[]}>"


def test_a_store_may_have_no_samples():
    with Store.from_local([]) as store:
        assert (len(store), list(store), store.take([])) == (0, [], ())


def test_a_length_may_be_fixed_on_each_rank_and_differ_between_them():
    with Store.from_local([{"y": WORLD.rank, "x": [1.5] * WORLD.rank or np.zeros(0)}] * 2) as store:
        assert [(len(each["x"]), each["y"]) for each in store] == [(n // 2, n // 2) for n in range(2 * WORLD.size)]


def test_keys_may_come_in_any_order():
    sample = {"a": np.arange(2), "b": np.ones(3)}
    with Store.from_local([dict(reversed(sample.items())) if WORLD.rank else sample, sample]) as store:
        for each in store:
            assert_same(each, sample)


@pytest.mark.parametrize("dtype", ["u1", "f2", "f8", [("a", "i2"), ("b", "f4")]], ids=str)
def test_masks_and_fill_values_come_back(dtype):
    data = np.arange(6).reshape(3, 2).astype(dtype)
    masked = [np.ma.array(data, mask=np.eye(3, 2), fill_value=data[2, 1]), np.ma.array(data[:1], mask=True)]
    masked[1].fill_value  # noqa: B018 (which makes NumPy store its default)
    given = [data, *masked] if WORLD.rank == WORLD.size - 1 else [data]
    with Store.from_local({"x": each, "y": 1} for each in given) as store:
        for reader in (store, copy.deepcopy(store)):
            assert list(reader[0]) == ["x", "y"] and reader[0]["x"].tolist() == data.tolist()
            for got, wanted in zip(reader.__getitems__([-2, -1]), masked, strict=True):
                assert (got["x"].tolist(), got["x"].fill_value) == (wanted.tolist(), wanted.fill_value)
            values, offsets = reader.take([-1, 0])["x"]
            assert (values.tolist(), offsets.tolist()) == (masked[1].tolist() + data.tolist(), [0, 1, 4])


def test_masked_cells_in_lists_and_alone_come_back():
    row = np.ma.masked_equal([1.0, 2.0], 2)
    with Store.from_local([([row, [3, 4]], row[1]), ([[5.0, 6.0]], 7.0)]) as store:
        assert [each.tolist() for each in (*store[0], *store[1])] == [[[1, None], [3, 4]], None, [[5, 6]], 7]


Pair = collections.namedtuple("Pair", "x y")


def test_a_named_tuple_keeps_its_names():
    with Store.from_local([Pair([1, 2.5], 3)]) as store:
        assert (type(store[0]), store[0].x.tolist(), store.take([0]).y.values.tolist()) == (Pair, [1, 2.5], [3])


def test_a_named_tuple_that_nobody_can_import_keeps_its_names():
    with Store.from_local([collections.namedtuple("Row", "a b")(1, 2)]) as store:
        assert pickle.loads(pickle.dumps(copy.deepcopy(store)[-1]))._asdict() == {"a": 1, "b": 2}


def test_a_masked_arrays_settings_survive_a_list_and_a_row():
    row = np.ma.array([1, -9], mask=[0, 1], fill_value=-9, hard_mask=True)
    record = np.ma.array([(1, 2.0)], dtype="i4,f8", mask=[(0, 1)])[0]
    with Store.from_local([([row, row], record)]) as store:
        rows, got = store[-1]
    assert (rows.filled().tolist(), rows.hardmask, got.tolist()) == ([[1, -9]] * 2, True, (1, None))


class WithUnit(np.ndarray):
    def __array_finalize__(self, other):
        self.unit = "m"


class Labelled:
    labels = "a", "b"

    def __array__(self, dtype=None, copy=None):
        return np.zeros(2)


def test_samples_are_copies_both_ways():
    given = np.arange(12).reshape(3, 4)
    with Store.from_local([given.T]) as store:
        given[...] = -1
        kept = store[0]
        store[0][...] = -2
        assert_array_equal(store[0], np.arange(12).reshape(3, 4).T)
    assert_array_equal(kept, np.arange(12).reshape(3, 4).T)


def test_a_generator_may_fill_one_buffer_again_and_again():
    buffer = np.zeros(2)
    with Store.from_local(np.add(buffer, 1, out=buffer) for _ in range(3)) as store:
        assert store.take([0, 1, 2]).values.tolist() == [1, 1, 2, 2, 3, 3]


def test_batches_overlap_and_end_in_any_order():
    with spread() as store:
        ids = np.array([119, 0, 60])
        pending = [store.take_async(ids - turn) for turn in range(4)]
        store.take_async(ids)  # dropped
        while not pending[1].test():
            pass
        for turn in (3, 1, 0, 2, 2):
            assert_joined(pending[turn].wait(), [graph(int(number - turn) % COUNT) for number in ids])


def test_threads_read_side_by_side():
    def read(seed):
        for ids in np.random.default_rng(seed).integers(COUNT, size=(3 if is_slow() else 40, 16)):
            assert_array_equal(store.take(ids)["label"].values, ids)

    with spread() as store, ThreadPoolExecutor(3) as pool:
        list(pool.map(read, range(3)))


def test_a_copy_reads_as_a_worker_does():
    with spread() as store:
        worker = copy.deepcopy(store)
        assert_joined(worker.take(range(COUNT)), [graph(number) for number in range(COUNT)])
        with pytest.raises(RuntimeError, match="can only read"):
            worker.free()
    with pytest.raises(RuntimeError, match="has been freed"):
        worker[0]


def test_bad_ids_are_refused():
    with spread() as store:
        for ids in ([COUNT], [0, -COUNT - 1], [1 << 70], np.array([2**64 - 1], "u8"), np.array([-(2**63)])):
            with pytest.raises(IndexError, match=f"sample {ids[-1]} is out of bounds for a store of {COUNT}"):
                store.take(ids)
        for ids in ([0.5], [True], np.ones(2, bool), np.ones((2, 2), int), 3, None):
            with pytest.raises(TypeError):
                store.take(ids)
        with pytest.raises(TypeError):
            store[1:3]
    store.free()
    with fails_with(MPI.ERR_WIN, "the store has been freed"):
        store[0]


def broken():
    yield np.zeros(1)
    raise OSError("the disk is gone")


@pytest.mark.parametrize(
    ("samples", "error", "text"),
    [
        (lambda: [np.zeros(2), np.zeros(2, "f4")], ValueError, r"sample 0 is float64\[n\], and sample 1 is float32"),
        (lambda: [np.zeros((2, 3)), np.zeros((2, 4))], ValueError, r"sample 1 is float64\[n, 4\]"),
        (lambda: [(1, 2), (1,)], ValueError, "sample 1 is"),
        (lambda: [{"a": 1}, {"b": 1}], ValueError, "'b'"),
        (lambda: [{"a": None}], TypeError, "not one of object"),
        (lambda: [np.zeros(2).view(WithUnit)], TypeError, "drop the rest of this WithUnit"),
        (lambda: [{"a": [Labelled()]}], TypeError, "drop the rest of this Labelled"),
        (lambda: [{"a": Pair(1, 2)}], TypeError, "drop the rest of this Pair"),
        (lambda: [b"ab\0"], TypeError, "drop the rest of this bytes"),
        (lambda: [[1, "a"]], TypeError, "can't hold all of a list's items"),
        (lambda: [[2**53 + 1, 0.5]], TypeError, "can't hold all of a list's items"),
        (lambda: [[2**63 + 1, -1]], TypeError, "can't hold all of a list's items"),
        (lambda: [[np.datetime64("3000"), np.datetime64(1, "ns")]], TypeError, "can't hold all of a list's items"),
        (lambda: [[np.ma.masked_equal([1], 1), np.ma.masked_equal([2], 2)]], TypeError, "differ in their fill value"),
        (lambda: 5, TypeError, "not iterable"),
        (broken, MPI.Exception, "the disk is gone"),
    ],
)
def test_bad_samples_on_one_rank_fail_on_all(samples, error, text):
    with pytest.raises(error if WORLD.rank == 0 else MPI.Exception, match=text):
        Store.from_local(samples() if WORLD.rank == 0 else [])


@pytest.mark.skipif(WORLD.size < 2, reason="needs ranks that disagree")
def test_ranks_must_agree_on_the_form():
    with pytest.raises(ValueError, match=r"rank 0 has float64\[n\], and rank 1 has \(float64\[n\]\)"):
        Store.from_local([(np.zeros(1),) if WORLD.rank else np.zeros(1)])
