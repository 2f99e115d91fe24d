"""Store against the samples that went in."""

import collections
import copy
import ctypes
import pickle
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.arrays import is_slow
from support.nested import Box, Pair, assert_equal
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


IRREGULAR = {
    "sizes": [np.ones((2, 3), "u1"), np.ones((2, 3), "u1"), np.arange(8, dtype="u1").reshape(4, 2).T],
    "dtypes": [np.zeros(2), np.zeros(2, "f4"), np.zeros(2, ">f4")],
    "words": ["cat", "dog", "horse"],
    "zeros at the end": [b"abc", b"abd", b"ab\0"],
    "a missing number": [1, 2, None],
    "a large number": [1, 2, 2**70],
    "scalars": [np.float32(1), np.float32(2), np.int8(3)],
    "kinds of number": [1, np.int64(2), 0.5],
    "kinds of sequence": [[(1, 2)], ([3, 4],), None],
    "lists of words": [["a", "bc"], ("de", ""), ["horse"]],
    "an empty list": [[1, 2], [3], []],
    "tuples": [(1, 2), (3,), ("a", 4)],
    "inexact lists": [[2**53 + 1, 0.5], [2**63 + 1, -1], [1, "a"]],
    "units of time": [[np.datetime64("3000"), np.datetime64(1, "ns")]] * 3,
    "nested": [{"a": [np.arange(3), "x"], "b": {}}, Pair(1, np.ones(1, "u1")), Box(np.eye(2))],
    "attributes": [np.zeros(2).view(WithUnit)] * 3,
}
IRREGULAR["attributes"][0].unit = "km"


@pytest.mark.parametrize("where", ["on each rank", "between ranks"])
def test_a_field_that_is_not_regular_keeps_its_values_and_types(where):
    """The odd value comes last, when the others have been taken for arrays."""
    samples = [{"id": turn, **{name: each[turn] for name, each in IRREGULAR.items()}} for turn in range(3)]
    is_apart = where == "between ranks" and WORLD.size > 1
    own = samples if not is_apart else samples[2:] if WORLD.rank else samples[:2]
    with Store.from_local(iter(own)) as store:
        batch = copy.deepcopy(store).take([2, 0, 1])
        assert (batch["id"].values.tolist(), store[0]["id"].dtype, store[0]["id"].shape) == ([2, 0, 1], int, ())
        for name, values in IRREGULAR.items():
            assert type(batch[name]) is list
            for got, turn in zip([*batch[name], store[1][name]], [2, 0, 1, 1], strict=True):
                assert_equal(got, values[turn])
        assert batch["attributes"][0].unit == "km"


@pytest.mark.parametrize(
    "samples",
    [
        [(1, [2.0]), (3, [4.0]), (1,)],
        [{"a": 1}, {"a": 2}, {"b": "x"}],
        [collections.Counter("a"), collections.Counter("aa"), collections.Counter("b")],
        [collections.OrderedDict(a=1, b=2), collections.OrderedDict(b=3, a=4), {"c": 5}],
        [[1, 2], [3, 4], (5, 6)],
        [{}, {}, None],
    ],
    ids=["lengths", "keys", "counters", "orders", "containers", "nothing"],
)
def test_samples_with_different_fields_are_kept_whole(samples):
    with Store.from_dataset(samples) as store:
        assert_equal(store.take(range(3)), samples)


def test_a_key_that_equals_no_copy_of_itself_is_kept():
    with Store.from_local([{float("nan"): 1}]) as store:
        assert repr(store[-1]) == "{nan: 1}"


def test_regular_values_come_back_as_arrays_scalars_and_strings():
    first = {
        "number": 1,
        "no axes": np.array(1),
        "list": [1, 2],
        "name": "cat",
        "code": b"ab",
        "view": memoryview(b"a"),
    }
    second = {**first, "number": np.int64(2), "list": (3,), "name": np.str_("dog")}
    with Store.from_local([first, types.MappingProxyType(second), collections.OrderedDict(second)]) as store:
        arrays = {"no axes": np.array(1), "list": np.array([3]), "view": np.array([97], "u1")}
        assert_equal(store[-2], {"number": np.int64(2), "name": "dog", "code": b"ab", **arrays})
        assert [each.values.tolist() for each in store.take([0, 1]).values()][2:4] == [[1, 2, 3], ["cat", "dog"]]


def test_sequences_and_buffers_of_numbers_come_back_as_arrays():
    with Store.from_local([(collections.deque([1, 2]), (ctypes.c_int64 * 2)(1, 2), range(1, 3))]) as store:
        assert_equal(store[-1], (np.array([1, 2]),) * 3)


def test_one_long_text_does_not_pad_the_others_of_its_list():
    words = ["a"] * 1000 + ["b" * 10_000]
    with Store.from_local([words]) as store:
        assert store[-1] == words


def test_long_columns_survive_their_growth_and_a_late_change():
    count = 30_000
    with Store.from_local(([number] * (number % 3 + 1), number or None) for number in range(count)[::-1]) as store:
        (values, offsets), numbers = store.take(range(count)[::-1])
    assert_array_equal(values, np.repeat(np.arange(count), np.diff(offsets)))
    assert numbers == [None, *range(1, count)]


def test_each_rank_loads_its_share_of_a_data_set():
    class Squares:
        def __len__(self):
            return 7

        def __getitem__(self, number):
            loaded.append(number)
            return number**2, str(number) * number

    loaded = []
    with Store.from_dataset(Squares()) as store:
        assert list(store) == [(number**2, str(number) * number) for number in range(7)]
    assert WORLD.allreduce(loaded) == list(range(7)) and len(loaded) <= -(-7 // WORLD.size)


@pytest.mark.parametrize("owners", OWNERS)
def test_columns_give_the_samples_of_their_rows(owners):
    table = np.arange(24.0).reshape(4, 6)
    ragged = np.arange(20, dtype="i2").reshape(10, 2), np.array([1, 3, 3, 4, 9], "u1")
    columns = {
        "y": table[:, 0],
        "masked numbers": np.ma.masked_greater(table[:, :1], 5),
        "rows": table.reshape(4, 3, 2),
        "strided": table[:, ::2],
        "no elements": np.zeros((4, 0, 2)),
        "names": np.array(["a", "bc", "", "d"]),
        "list": ["cat", None, [1], 2.5],
        "objects": np.array([{}, "x", 1, 2], object),
        "masked": np.ma.masked_greater(table, 20),
    }
    pairs = {"ragged": ragged, "even": (np.arange(8), [0, 2, 4, 6, 8]), "empty rows": (np.zeros((9, 0)), ragged[1])}
    count = 4 * (WORLD.rank in OWNERS[owners])
    given = {key: each[:count] for key, each in columns.items()}
    with Store.from_arrays(given | {key: (values, at[: count + 1]) for key, (values, at) in pairs.items()}) as store:
        assert len(store) == 4 * len(OWNERS[owners])
        for row, sample in enumerate(store.__getitems__(range(-4, 0))):
            expected = {key: each[row] for key, each in columns.items()} | {"names": str(columns["names"][row])}
            assert_equal(sample, expected | {key: values[at[row] : at[row + 1]] for key, (values, at) in pairs.items()})


def test_columns_may_be_a_tuple_or_one_and_may_differ_between_ranks():
    last, planes = WORLD.size - 1, np.arange(4 + 4 * WORLD.rank).reshape(2, -1, 2).transpose(2, 0, 1)
    with Store.from_arrays((np.full(2, "a" * (1 + WORLD.rank)), np.ones((2, WORLD.rank + 1)), planes)) as store:
        assert_equal(store[-1], ("a" * (1 + last), np.ones(last + 1), np.arange(1, 4 + 4 * last, 2).reshape(2, -1)))
        with Store.from_arrays(store.take([0, -1])[1]) as rows:
            assert_equal(rows[1], np.ones(last + 1))


def broken():
    yield np.zeros(1)
    raise OSError("the disk is gone")


@pytest.mark.parametrize(
    ("make", "bad", "error", "text"),
    [
        (Store.from_local, lambda: [(1, 2), (1, threading.Lock())], TypeError, "cannot pickle this rank's sample 1"),
        (Store.from_local, lambda: 5, TypeError, "not iterable"),
        (Store.from_local, broken, MPI.Exception, "the disk is gone"),
        (Store.from_dataset, broken, TypeError, "must have a length and ids"),
        (Store.from_arrays, lambda: {"x": np.ones(2), "y": [1]}, ValueError, "same number of samples.*'x': 2, 'y': 1"),
        (Store.from_arrays, dict, ValueError, "there must be fields"),
        (Store.from_arrays, lambda: {"x": "abc"}, TypeError, "'x' must be an array with axes"),
        (Store.from_arrays, lambda: {"x": (np.ones(2), [0.0, 2.0])}, TypeError, "must be integers"),
        (Store.from_arrays, lambda: {"x": (np.ones(2), [0, 3])}, ValueError, "from 0 to its 2 rows"),
        (Store.from_arrays, lambda: {"x": (np.ones(2), [-1, 2])}, ValueError, "from 0 to its 2 rows"),
        (Store.from_arrays, lambda: {"x": (np.ones(2), np.array([0, 2, 1], "u8"))}, ValueError, "never fall"),
    ],
)
def test_bad_samples_on_one_rank_fail_on_all(make, bad, error, text):
    with pytest.raises(error if WORLD.rank == 0 else MPI.Exception, match=text):
        make(bad() if WORLD.rank == 0 else [])


@pytest.mark.skipif(WORLD.size < 2, reason="needs ranks that disagree")
def test_ranks_must_agree_on_the_length_of_a_data_set():
    with pytest.raises(ValueError, match="length of the data set must be the same"):
        Store.from_dataset([1] * WORLD.rank)
