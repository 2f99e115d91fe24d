"""`GlobalDict` agrees with Python's dict, and each access is atomic."""

import collections
import decimal
import enum
import fractions
import os
import pickle
import random

import numpy as np
import pytest
from mpi4py import MPI
from support.windows import WORLD, fails_with

from osc_rdma import GlobalDict

STEPS = int(os.environ.get("OSC_RDMA_TEST_EXAMPLES", "60"))
RANK, SIZE = WORLD.rank, WORLD.size


def emptied(d):
    d.sync()
    if RANK == 0:
        d.clear()
    d.sync()
    return d


@pytest.fixture(scope="module")
def dicts():
    with GlobalDict(WORLD) as objects, GlobalDict(WORLD, value_dtype=np.int64) as counts:
        yield objects, counts


@pytest.fixture
def objects(dicts):
    return emptied(dicts[0])


@pytest.fixture
def counts(dicts):
    return emptied(dicts[1])


def outcome(call, *arguments):
    try:
        return call(*arguments)
    except KeyError as error:
        return "KeyError", error.args


def assert_holds(d, expected):
    """Collective."""
    d.sync()
    assert (dict(d.items()), len(d), set(d)) == (expected, len(expected), set(expected))
    held = [item for items in WORLD.allgather(d.local_items()) for item in items]
    assert (dict(held), len(held)) == (expected, len(expected))


def test_random_histories_agree_with_a_dict(objects):
    """All ranks change all shards at once. Each has keys of its own, so it knows what every access must give."""
    chance, model = random.Random(RANK), {}
    keys = [key for n in range(RANK, 12 * SIZE, SIZE) for key in (n, str(n) * n, b"%d" % n, (n, "x"), n + 0.5)]
    for step in range(STEPS):
        key, value = chance.choice(keys), (step, chance.randbytes(chance.choice([0, 3, 50, 700, 40_000])))
        name, *arguments = chance.choice(
            [(name, key) for name in ("__getitem__", "__delitem__", "__contains__", "get", "pop")]
            + [(name, key, value) for name in ("__setitem__", "__setitem__", "setdefault", "get", "pop")]
            + [("update", [(each, value[: len(str(each)) % 2]) for each in chance.choices(keys, k=9)])]
        )
        assert outcome(getattr(objects, name), *arguments) == outcome(getattr(model, name), *arguments)
    assert_holds(objects, {key: value for each in WORLD.allgather(model) for key, value in each.items()})


def test_one_rank_wins_a_setdefault_and_one_a_pop(objects):
    keys = range(STEPS // 4)
    winners = [objects.setdefault(key, RANK) for key in keys]
    assert WORLD.allgather(winners) == [winners] * SIZE
    popped = [(key, objects.pop(key, None)) for key in keys[::2]]
    objects.sync()
    while (item := outcome(objects.popitem))[0] != "KeyError":
        popped.append(item)
    assert sorted(item for item in WORLD.allreduce(popped) if item[1] is not None) == list(enumerate(winners))


def test_a_value_of_many_messages_is_never_torn(objects):
    for step in range(3):
        objects["large"] = bytes([RANK]) * (600_000 + step)
        assert len(set(objects["large"][::1000])) == 1


class Colour(enum.IntEnum):
    RED = 1


EQUAL_KEYS = [
    (1, 1.0, True, np.int8(1), np.True_, np.float32(1), 1 + 0j, fractions.Fraction(1), decimal.Decimal(1), Colour.RED),
    (0, -0.0, False),
    (-1, np.int64(-1)),
    (2**64 - 1, np.uint64(2**64 - 1)),
    (2**70, 2.0**70),
    (0.5, np.float16(0.5), fractions.Fraction(1, 2), decimal.Decimal("0.50")),
    (fractions.Fraction(1, 10), decimal.Decimal("0.1")),
    (0.1, np.float64(0.1)),
    (float("inf"), np.float32("inf")),
    (1j, complex(-0.0, 1), np.complex64(1j)),
    ("1", np.str_("1")),
    (b"1", np.bytes_(b"1")),
    (b"1\0",),
    ("",),
    ("größe",),
    ("\udcff",),
    ((),),
    ((1, ("ab", "ab")), (1.0, ("ab", "".join("ab"))), collections.namedtuple("Pair", "a b")(True, ("ab", "ab"))),
]


def test_equal_keys_meet_and_others_do_not(counts):
    counts.accumulate([key for keys in EQUAL_KEYS for key in keys], 1)
    counts.accumulate(np.array([2**64 - 1], np.uint64), 0)
    assert_holds(counts, {keys[0]: SIZE * len(keys) for keys in EQUAL_KEYS})


def test_words_and_integers_are_counted_exactly(counts):
    def keys_of(rank):
        numbers = np.random.default_rng(rank).zipf(1.1, (100, 300)) % 50_000 - 9
        return numbers.astype(np.int32), [f"word {number}" for number in numbers[0]]

    numbers, words = keys_of(RANK)
    counts.accumulate(numbers, 1)
    counts.accumulate(np.array(words), np.full(len(words), 2))
    expected = collections.Counter()
    for each, names in map(keys_of, range(SIZE)):
        expected.update([*each.ravel().tolist(), *names, *names])
    assert_holds(counts, expected)
    assert counts.take(numbers).tolist() == [[expected[number] for number in row] for row in numbers.tolist()]
    assert counts.take(["no", words[0], "no", 0.5], default=-1).tolist() == [-1, expected[words[0]], -1, -1]
    assert counts.take([]).shape == (0,)
    with pytest.raises(KeyError, match="'no'"):
        counts.take([words[0], "no"])


def test_operators_and_dtypes():
    with GlobalDict(WORLD, np.int16, np.float32) as d:
        d.accumulate([1, 2, 1, 2], [RANK, 3, -5, np.nan], np.maximum)
        d.accumulate(np.array([3, 3]), [7, 8], MPI.REPLACE)
        d.accumulate(4, 2, np.multiply)
        d.accumulate([5, 5], 3, np.subtract)
        d.sync()
        expected = np.float32([SIZE - 1, np.nan, 8, 2**SIZE, -6 * SIZE])
        np.testing.assert_array_equal(d.take(range(1, 6)), expected, strict=True)
        assert (type(d[3]), d.get("three"), 2**40 in d) == (np.float32, None, False)
        for key, error in [("three", TypeError), (1.5, TypeError), (2**15, OverflowError)]:
            with pytest.raises(error):
                d[key] = 1
            with pytest.raises(error):
                d.accumulate(np.array([9, key], type(key)), 1)
        assert 9 not in d
    with fails_with(MPI.ERR_WIN, "the dict has been freed"):
        d[1]


def test_an_array_of_integers_must_fit_float_keys():
    with GlobalDict(MPI.COMM_SELF, np.float32, int) as d:
        with pytest.raises(ValueError, match="cannot hold the key 16777217"):
            d.accumulate(np.array([0, 2**24 + 1, 2**25]), 1)
        assert not d


def test_a_mistake_writes_nothing(objects, counts):
    for error, call, *arguments in [
        (TypeError, counts.accumulate, [*range(1000), [1]], 1),
        (ValueError, counts.accumulate, [1, float("nan")], 1),
        (ValueError, counts.accumulate, [1, 2], [1, 2, 3]),
        (TypeError, counts.accumulate, [1], 0.5),
        (TypeError, counts.accumulate, [1], 1, np.divide),
        (TypeError, counts.accumulate, np.ma.array([1, 2], mask=[0, 1]), 1),
        (TypeError, counts.__setitem__, 1, [1, 2]),
        (TypeError, counts.setdefault, 1),
        (TypeError, objects.accumulate, [1], 1),
        (TypeError, objects.update, {1: 1, None: 2}),
        (TypeError, objects.update, {1: 1, 2: (n for n in ())}),
        (TypeError, pickle.dumps, objects),
    ]:
        with pytest.raises(error):
            call(*arguments)
    assert not objects
    assert not counts


def test_a_bad_dtype_on_one_rank_fails_on_all():
    with pytest.raises(MPI.Exception if RANK else TypeError, match="value_dtype must be one of numbers"):
        GlobalDict(WORLD, value_dtype=int if RANK else str)
    if SIZE > 1:
        with pytest.raises(ValueError, match="must be the same on all ranks"):
            GlobalDict(WORLD, key_dtype=int if RANK else str)
