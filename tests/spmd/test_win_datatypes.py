"""Derived datatypes select the right elements on the origin, the result and the target."""

import random

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.layouts import SPAN, make_layouts
from support.nests import random_nest
from support.windows import WORLD, dynamic_over, expose, fails_with, locked


@pytest.fixture
def layouts():
    made = make_layouts()
    yield made
    for layout in made:
        layout.datatype.Free()


def test_the_layouts_select_what_mpi_packs(layouts):
    for layout in layouts:
        packed = np.zeros(len(layout.indices), "i")
        MPI.COMM_SELF.Sendrecv(layout.over(np.arange(SPAN, dtype="i")), 0, recvbuf=packed)
        assert_array_equal(packed, layout.indices, layout.name)


@pytest.mark.parametrize("call", ["Put", "Get", "Accumulate", "Get_accumulate"])
def test_every_constructor_works_on_every_side(flavor, call, layouts):
    count = len(layouts)
    held = np.arange(count * count * SPAN, dtype="i").reshape(-1, SPAN)
    source, results = -np.arange(1, SPAN + 1, dtype="i"), np.zeros_like(held)
    expected, expected_results = held.copy(), results.copy()
    with expose(flavor, held.ravel()) as w:
        rows = w.scaled(range(count * count), [count * row + (row + 5) % count for row in range(count)])
        with w.epoch():
            for row in rows:
                origin, result, target = (
                    layouts[row // count],
                    layouts[(row // count + 3) % count],
                    layouts[row % count],
                )
                buffers = []
                if call != "Get":
                    buffers.append(origin.over(source))
                    expected[row, target.indices] *= call != "Put"
                    expected[row, target.indices] += source[origin.indices]
                if call.startswith("Get"):
                    buffers.append(result.over(results[row]))
                    expected_results[row, result.indices] = held[row, target.indices]
                rank = w.rank if w.slow and row % 3 else w.right  # all ranks hold the same values
                getattr(w.win, call)(*buffers, rank, target.at(w.at(rank, row * SPAN)))
        assert_array_equal(results, expected_results)
        assert_array_equal(w.settled().reshape(-1, SPAN), expected)


def test_large_strided_transfers_span_many_batches(any_flavor):
    with expose(any_flavor, np.zeros(60_000)) as w:
        blocks = 40 if w.slow else 10_000
        spread, paired = (
            MPI.DOUBLE.Create_vector(blocks, 2, 6).Commit(),
            MPI.DOUBLE.Create_vector(2 * blocks, 1, 2).Commit(),
        )
        source, got, old = np.arange(4.0 * blocks), np.zeros(4 * blocks), np.zeros(2 * blocks)
        target = (w.at(w.right), 1, spread)
        with w.epoch():
            w.win.Put([source, 1, paired], w.right, target)
            w.win.Flush(w.right)
            w.win.Get_accumulate([source, 1, paired], old, w.right, target)
            w.win.Flush(w.right)
            w.win.Get([got, 1, paired], w.right, target)
        assert_array_equal(old, source[::2])
        assert_array_equal(got.reshape(-1, 2).T, [2 * old, 0 * old])
        expected = np.zeros((10_000, 6))
        expected[:blocks, :2] = 2 * old.reshape(-1, 2)
        assert_array_equal(w.settled(), expected.ravel())
        spread.Free()
        paired.Free()


def test_a_struct_of_mixed_types_skips_its_padding(flavor):
    datatype = MPI.Datatype.Create_struct([1, 1, 3], [0, 8, 16], [MPI.CHAR, MPI.DOUBLE, MPI.SHORT]).Commit()
    members = np.isin(np.arange(72) % 24, [0, *range(8, 22)])
    source = np.arange(1, 73, dtype="u1")
    with expose(flavor, np.zeros(72, "u1")) as w:
        with w.epoch():
            w.win.Put([source, 3, datatype], w.right, w.at(w.right))
        assert_array_equal(w.settled(), source * members)
    datatype.Free()


def test_absolute_addresses_are_relative_to_bottom(flavor):
    parts = [np.array([1.0, 2.0]), np.array([3.0])]
    datatype = MPI.DOUBLE.Create_hindexed([2, 1], [MPI.Get_address(part) for part in parts]).Commit()
    with expose(flavor, np.arange(10.0, 16.0)) as w:
        with w.epoch():
            w.win.Put([MPI.BOTTOM, 1, datatype], w.right, (w.at(w.right), 3, MPI.DOUBLE))
            w.win.Flush(w.right)
            w.win.Get([MPI.BOTTOM, 1, datatype], w.right, (w.at(w.right, 3), 3, MPI.DOUBLE))
        assert_array_equal(np.concatenate(parts), [13, 14, 15])
        assert_array_equal(w.settled(), [1, 2, 3, 13, 14, 15])
    datatype.Free()


def test_one_datatype_may_span_several_attached_regions():
    pool = np.zeros((3, 2048))
    regions, values, got = [row[:2] for row in pool], np.arange(1.0, 7.0), np.zeros(6)
    with dynamic_over(pool) as w:
        for region in regions:
            w.win.Attach(region)
        w.comm.Barrier()
        datatype = MPI.DOUBLE.Create_hindexed_block(2, [w.at(w.right, 2048 * row) for row in (2, 0, 1)]).Commit()
        with w.epoch():
            w.win.Put(values, w.right, (0, 1, datatype))
            w.win.Flush(w.right)
            w.win.Get_accumulate(values, got, w.right, (0, 1, datatype))
        assert_array_equal(got, values)
        assert_array_equal(w.settled()[:, :3], [[6, 8, 0], [10, 12, 0], [2, 4, 0]])
        datatype.Free()
        for region in regions:
            w.win.Detach(region)


def test_a_datatype_may_be_freed_at_once_and_its_handle_reused(flavor):
    values, expected = np.array([1, 2, 3], "i"), np.zeros((8, 24), "i")
    with expose(flavor, expected.ravel()) as w:
        with w.epoch():
            for row in range(8):
                datatype = MPI.INT.Create_vector(3, 1, row + 1).Commit()
                w.win.Put(values, w.right, (w.at(w.right, 24 * row), 1, datatype))
                datatype.Free()
                expected[row, :: row + 1][:3] = values
        assert_array_equal(w.settled(), expected.ravel())


def test_a_datatype_that_was_long_in_use_is_forgotten_with_its_handle():
    got = np.zeros(3, "i")
    with expose("allocate", np.arange(40, dtype="i"), MPI.COMM_SELF) as w, w.epoch():
        for stride in range(2, 10):
            datatype = MPI.INT.Create_vector(3, 1, stride).Commit()
            holder = datatype.Dup() if stride % 2 else None  # it puts off the datatype's end
            for _ in range(500):
                w.win.Get(got, 0, (0, 1, datatype))
                w.win.Flush(0)
                assert got.tolist() == [0, stride, 2 * stride]
            datatype.Free()
            if holder:
                holder.Free()


def test_an_empty_datatype_moves_nothing(flavor):
    empty, result = MPI.INT.Create_vector(0, 1, 2).Commit(), np.full(2, 7, "i")
    with expose(flavor, np.ones(2, "i")) as w:
        with w.epoch():
            for call in (w.win.Put, w.win.Get, w.win.Accumulate):
                call([result, 1, empty], w.right, (w.at(w.right), 1, empty))
        assert_array_equal([result, w.settled()], [[7, 7], [1, 1]])
    empty.Free()


def _random_datatype(choose, depth):
    """Constructors nested at random over bytes, shorts and doubles. Entries may overlap, so it is only read."""
    if depth == 0:
        return choose.choice([MPI.BYTE, MPI.SHORT, MPI.DOUBLE]).Dup()
    inner, other = (_random_datatype(choose, below) for below in (depth - 1, choose.randrange(depth)))
    count, length, stride = choose.randint(1, 3), choose.randint(1, 3), choose.choice([-3, -2, 1, 2, 3, 4])
    lengths, places = [choose.randint(1, 2) for _ in range(2)], choose.sample(range(-4, 5), 2)
    constructors = [
        lambda: inner.Create_contiguous(count),
        lambda: inner.Create_vector(count, length, stride),
        lambda: inner.Create_hvector(count, length, 8 * stride),
        lambda: inner.Create_indexed(lengths, [2 * place for place in places]),  # Intel MPI mispacks overlaps here
        lambda: inner.Create_hindexed_block(length, [8 * place for place in places]),
        lambda: inner.Create_resized(8 * places[0], 8 * length),
        lambda: inner.Create_subarray([3, 4], [count, length], [3 - count, 1]),
        lambda: MPI.Datatype.Create_struct(lengths, [8 * place for place in places], [inner, other]),
    ]
    datatype = choose.choice(constructors)()
    inner.Free()
    other.Free()
    return datatype


def test_randomly_nested_datatypes_select_what_mpi_packs():
    choose, middle = random.Random(WORLD.rank), 1 << 17
    memory = np.random.default_rng(0).integers(0, 256, 2 * middle, "u1")
    with expose("allocate", np.tile(memory, 2), MPI.COMM_SELF) as w, w.epoch():
        for _ in range(w.scaled(200, 20)):
            datatype = _random_datatype(choose, choose.randint(1, 3)).Commit()
            packed, got = np.zeros((2, 2 * datatype.size), "u1")
            MPI.COMM_SELF.Sendrecv([memory[middle:], 2, datatype], 0, recvbuf=[packed, MPI.PACKED])
            w.win.Get([got, MPI.BYTE], 0, (middle, 2, datatype))
            w.win.Put([memory[middle:], 2, datatype], 0, (memory.size, packed.size, MPI.BYTE))
            w.win.Flush(0)
            w.win.Sync()
            assert_array_equal(got, packed)
            assert_array_equal(w.local[memory.size :][: packed.size], packed)
            datatype.Free()


def test_strided_blocks_of_every_small_length_leave_their_gaps_alone():
    blocks, longest = 7, 70
    with expose("allocate", np.zeros(blocks * (longest + 1), "u1")) as w:
        for length in range(1, w.scaled(longest, 17) + 1):
            sent = (np.arange(blocks * length) % 250 + 1).astype("u1").reshape(blocks, length)
            fetched, vector = np.zeros_like(sent), MPI.BYTE.Create_vector(blocks, length, longest + 1).Commit()
            with locked(w.win, w.right):
                w.win.Put(sent, w.right, (0, 1, vector))
                w.win.Flush(w.right)
                w.win.Get(fetched, w.right, (0, 1, vector))
            vector.Free()
            assert_array_equal(fetched, sent)
            assert_array_equal(w.settled().reshape(blocks, -1), np.pad(sent, ((0, 0), (0, longest + 1 - length))))


def _nests(rng, basic, room, most):
    """A committed nest and a count, for which it fits in `room` elements."""
    while True:
        nest, count = random_nest(rng, basic, rng.integers(1, 4), most), int(rng.choice([1, 1, 2, 20]))
        if count * nest.extent <= room and count * len(nest.places) <= 4 * most:
            nest.datatype.Commit()
            return nest, count
        nest.datatype.Free()


def test_random_nests_move_what_numpy_selects(flavor):
    rng, room = np.random.default_rng(2), 40_000
    expected, spread = np.zeros(room, "i8"), np.arange(room)
    with expose(flavor, expected) as w:
        with w.epoch():
            for _ in range(w.scaled(60, 6)):
                nest, count = _nests(rng, MPI.INT64_T, room, w.scaled(5000, 100))
                places, target = nest.row(count), (w.at(w.right), count, nest.datatype)
                values, old, got = rng.integers(1000, size=len(places)), np.zeros_like(places), np.zeros(room, "i8")
                w.win.Put([spread, count, nest.datatype], w.right, target)
                w.win.Flush(w.right)
                w.win.Accumulate(values, w.right, target)
                w.win.Get_accumulate([spread, count, nest.datatype], old, w.right, target)
                w.win.Flush(w.right)
                w.win.Get([got, count, nest.datatype], w.right, target)
                w.win.Flush(w.right)
                nest.datatype.Free()
                expected[places] = 2 * places + values
                assert_array_equal(old, places + values)
                assert_array_equal(got[places], expected[places])
                assert np.count_nonzero(got) == np.count_nonzero(expected[places])
        assert_array_equal(w.settled(), expected)


def test_random_nests_may_cross_adjacent_regions():
    rng, pool = np.random.default_rng(6), np.zeros(1200, "i8")
    regions, expected = np.split(pool, [1, 7, 100, 101, 600]), pool.copy()
    with dynamic_over(pool) as w:
        for region in regions:
            w.win.Attach(region)
        w.comm.Barrier()
        with w.epoch():
            for _ in range(w.scaled(15, 2)):
                nest, count = _nests(rng, MPI.INT64_T, len(pool), 50)
                places = nest.row(count)
                old = np.zeros_like(places)
                w.win.Get_accumulate(places, old, w.right, (w.at(w.right), count, nest.datatype))
                w.win.Flush(w.right)
                nest.datatype.Free()
                assert_array_equal(old, expected[places])
                expected[places] += places
        assert_array_equal(w.settled(), expected)
        for region in regions:
            w.win.Detach(region)


PAIRS = {"SHORT_INT": "h", "TWOINT": "i", "LONG_INT": "l", "FLOAT_INT": "f", "DOUBLE_INT": "d", "LONG_DOUBLE_INT": "g"}


def _pairs(rng, name, count):
    """Few values, so that many tie."""
    pairs = np.zeros(count, np.dtype([("value", PAIRS[name]), ("index", "i")], align=True))
    pairs["value"], pairs["index"] = rng.integers(-2, 3, count), rng.integers(-70_000, 70_000, count)
    return pairs


def _located(op, held, offered):
    beats = np.greater if op == MPI.MAXLOC else np.less
    tie_won = (offered["value"] == held["value"]) & (offered["index"] < held["index"])
    return np.where(beats(offered["value"], held["value"]) | tie_won, offered, held)


@pytest.mark.parametrize("name", PAIRS)
def test_long_rows_of_pairs_keep_their_padding(flavor, name):
    rng = np.random.default_rng(5)
    held = _pairs(rng, name, 12_000)
    byte = np.arange(held.nbytes) % held.itemsize - held.dtype.fields["index"][1]
    padding = (byte >= 4) | ((byte < 0) & (byte >= -2) & (name == "SHORT_INT"))
    held.view("u1")[padding] = 0xA5
    with expose(flavor, held.view("u1")) as w:
        count, expected = w.scaled(len(held) - 1, 50), held.copy()
        with w.epoch():
            for op in (MPI.MAXLOC, MPI.MINLOC):
                offered = _pairs(rng, name, count)
                w.win.Accumulate([offered.view("u1"), getattr(MPI, name)], w.right, w.at(w.right), op)
                expected[:count] = _located(op, expected[:count], offered)
        assert_array_equal(w.settled().view(held.dtype), expected)
        assert (w.settled()[padding] == 0xA5).all()


@pytest.mark.parametrize("name", PAIRS)
def test_pairs_in_random_nests_keep_the_best_value_and_the_lowest_index(flavor, name):
    rng, room, basic = np.random.default_rng(3), 6000, getattr(MPI, name)
    expected = _pairs(rng, name, room)
    with expose(flavor, expected.view("u1")) as w:
        with w.epoch():
            for turn in range(w.scaled(8, 2)):
                nest, count = _nests(rng, basic, room, w.scaled(1500, 40))
                places, op = nest.row(count), (MPI.MAXLOC, MPI.MINLOC)[turn % 2]
                held, offered, old = expected[places], _pairs(rng, name, len(places)), _pairs(rng, name, len(places))
                target = (w.at(w.right), count, nest.datatype)
                w.win.Get_accumulate([offered.view("u1"), basic], [old.view("u1"), basic], w.right, target, op)
                w.win.Flush(w.right)
                nest.datatype.Free()
                expected[places] = _located(op, held, offered)
                assert_array_equal(old, held)
        assert_array_equal(w.settled().view(expected.dtype), expected)


def test_more_irregular_datatypes_than_a_target_remembers_stay_apart():
    rng, room = np.random.default_rng(4), 500
    with expose("create", np.arange(room)) as w:
        lists = [rng.choice(room, 40, replace=False) for _ in range(w.scaled(200, 4))]
        datatypes = [MPI.INT64_T.Create_indexed_block(1, places.tolist()).Commit() for places in lists]
        chosen = rng.integers(len(lists), size=10 * len(lists))
        got = np.zeros((len(chosen), 40), "i8")
        with w.epoch():
            for row, index in zip(got, chosen, strict=True):
                w.win.Get(row, w.right, (0, 1, datatypes[index]))
        assert_array_equal(got, np.array(lists)[chosen])
        for datatype in datatypes:
            datatype.Free()


def test_a_vast_datatype_is_out_of_range_at_once(flavor):
    row = MPI.BYTE.Create_hvector(10**6, 1, 0)  # so many blocks come before the first one outside
    plane = row.Create_hvector(10**6, 1, 0)
    source, target = (plane.Create_hvector(2, 1, stride).Commit() for stride in (0, 1 << 40))
    with expose(flavor, np.zeros(8, "u1")) as w, w.epoch(), fails_with(MPI.ERR_RMA_RANGE):
        w.win.Put([np.ones(1, "u1"), 1, source], w.right, (w.at(w.right), 1, target))
    for datatype in (row, plane, source, target):
        datatype.Free()


def test_a_duplicate_of_a_predefined_type_is_one_element():
    datatype, old = MPI.INT.Dup(), np.zeros(1, "i")
    with expose("allocate", np.full(1, 5, "i")) as w:
        with w.epoch():
            w.win.Fetch_and_op([np.ones(1, "i"), datatype], [old, datatype], w.right)
        assert_array_equal([old, w.settled()], [[5], [6]])
    datatype.Free()
