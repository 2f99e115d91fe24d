"""Every layout and every accumulate, with device memory as origin, result and window, by whatever route there is."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.gpu import ROUTE, CupyArray, NumbaArray, Stream, Tensor, call, needs_agent, on_device, use_device
from support.layouts import SELECTED, SPAN, make_layouts
from support.nests import random_nest
from support.operators import BASIC_TYPES, combined
from support.random_program import RandomProgram
from support.windows import WORLD, dynamic_over, expose, fails_with, locked

RANK, RIGHT, LEFT = WORLD.rank, (WORLD.rank + 1) % WORLD.size, (WORLD.rank - 1) % WORLD.size
KINDS = {"host": np.array, "device": CupyArray}


def window(kind, initial):
    return expose("allocate", initial) if kind == "host" else on_device("create", CupyArray(initial))


def test_each_constructor_selects_its_elements_on_both_sides():
    layouts, values = make_layouts(), np.arange(1, SPAN + 1, dtype="i")
    source, results = CupyArray(values), [CupyArray(np.zeros(SPAN, "i")) for _ in layouts]
    expected = np.zeros((2, len(layouts), SPAN), "i")
    with window("device", expected[0].ravel()) as w:
        with w.epoch():
            for index, (target, origin) in enumerate(zip(layouts, layouts[5:] + layouts[:5], strict=True)):
                w.win.Put(origin.over(source), RIGHT, target.at(w.at(RIGHT, index * SPAN)))
                w.win.Flush(RIGHT)
                w.win.Get(origin.over(results[index]), RIGHT, target.at(w.at(RIGHT, index * SPAN)))
                expected[0, index, target.indices] = expected[1, index, origin.indices] = values[origin.indices]
        assert_array_equal([w.settled().reshape(-1, SPAN), [each.get() for each in results]], expected)
    assert np.count_nonzero(expected) == 2 * SELECTED * len(layouts)
    for layout in layouts:
        layout.datatype.Free()


@pytest.mark.parametrize("seed", range(8))
def test_random_nests_are_put_added_to_and_fetched(seed):
    rng, make = np.random.default_rng(seed), KINDS["host" if seed % 4 == 3 else "device"]
    dtype = np.dtype(["i1", "i2", "f4", "f8"][seed // 2])
    basic = MPI.Datatype.fromcode(dtype.char)
    nest = random_nest(rng, basic, 3, 4000)
    places, datatype = nest.row(2), nest.datatype.Commit()
    values, expected = rng.integers(1, 50, len(places)).astype(dtype), np.zeros((2, 2 * nest.extent), dtype)
    expected[:, places] = values, 2 * values
    fetched = make(np.zeros_like(expected[0]))
    with window("device", np.zeros_like(expected[0])) as w:
        with w.epoch():
            w.win.Put(make(values), RIGHT, (0, 2, datatype))
            w.win.Flush(RIGHT)
            w.win.Get_accumulate(make(values), [fetched, 2, datatype], RIGHT, (0, 2, datatype))
        assert_array_equal([np.asarray(fetched), w.settled()], expected)
    datatype.Free()


@pytest.mark.parametrize(("kind", "skew"), [("device", 0), ("host", 1)], ids=["aligned", "unaligned, from the host"])
def test_all_types_and_operators_agree_with_numpy(kind, skew):
    by_dtype = {(basic.dtype, operator): basic for basic in BASIC_TYPES for operator in basic.operators}
    cases, count, slot = [(basic, operator) for (_, operator), basic in by_dtype.items()], 5, 192
    rng, (held, offered) = np.random.default_rng(7), np.zeros((2, len(cases) * slot), "u1")

    def typed(memory, index):
        return memory[index * slot + skew :][: count * cases[index][0].dtype.itemsize].view(cases[index][0].dtype)

    for index, (basic, _) in enumerate(cases):
        typed(held, index)[:], typed(offered, index)[:] = basic.sample(rng, count), basic.sample(rng, count)
    source, results = KINDS[kind](offered), KINDS[kind](np.zeros_like(held))
    with window("device", held) as w:
        with w.epoch():
            for index, (basic, operator) in enumerate(cases):
                buffers = [[each[index * slot + skew :], count, basic.datatype] for each in (source, results)]
                w.win.Get_accumulate(*buffers, RIGHT, index * slot + skew, getattr(MPI, operator))
        final, results = w.settled(), np.asarray(results)
    for index, (basic, operator) in enumerate(cases):
        expected = combined(operator, typed(held, index), typed(offered, index))
        assert np.array_equal(typed(final, index), expected), f"{operator} on {basic.name}"
        assert np.array_equal(typed(results, index), typed(held, index)), f"{operator} on {basic.name}"
        assert not final[index * slot + skew + expected.nbytes : (index + 1) * slot].any()


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("operator", ["SUM", "PROD", "MAX"])
def test_floats_of_every_magnitude_are_rounded_as_numpy_does(operator, dtype):
    rng = np.random.default_rng(3)
    held, offered = np.nan_to_num(np.frombuffer(rng.bytes(16_000), dtype)).reshape(2, -1)
    held[:50], offered[:50] = np.finfo(dtype).smallest_subnormal * rng.integers(-99, 99, (2, 50)).astype(dtype)
    with window("device", held) as w:
        with w.epoch():
            w.win.Accumulate(CupyArray(offered), RIGHT, op=getattr(MPI, operator))
        with np.errstate(over="ignore"):
            assert_array_equal(w.settled(), combined(operator, held, offered))


@pytest.mark.parametrize("dtype", ["u1", "i8", "c16"])
@pytest.mark.parametrize("flavor", ["create", "dynamic"])
def test_each_ticket_is_drawn_once_by_threads_of_all_ranks(flavor, dtype):
    def draw(make):
        for index in range(8):
            w.win.Fetch_and_op(one[make], old[make][index : index + 1], 0, w.at(0, 1))

    one, old = ({make: make(np.full(size, 1, dtype)) for make in KINDS.values()} for size in (1, 8))
    with on_device(flavor, CupyArray(np.zeros(3, dtype))) as w:
        with w.epoch(), ThreadPoolExecutor(2) as threads:
            list(threads.map(draw, KINDS.values()))
        total = 16 * WORLD.size
        assert WORLD.bcast(w.settled().tolist()) == [0, total, 0]
    assert sorted(WORLD.allreduce(np.concatenate(list(old.values())).real.tolist())) == list(range(total))


@pytest.mark.parametrize("kind", KINDS)
def test_accumulates_keep_their_order_across_streams_and_kinds_of_memory(kind):
    first, second, old = (CupyArray(np.full(4, value)) for value in (1, 2, 0))
    with window(kind, np.zeros(4, int)) as w:
        with w.epoch():
            with Stream() as slow:
                slow.sleep()
                w.win.Accumulate(first, RIGHT, op=MPI.REPLACE)
            with Stream():
                w.win.Get_accumulate(second, old, RIGHT, op=MPI.REPLACE)
            w.win.Accumulate(np.full(4, 10), RIGHT, op=MPI.PROD)
        assert_array_equal([old.get(), w.settled()], [[1] * 4, [20] * 4])


def test_a_result_may_overlap_its_source():
    both = CupyArray(np.arange(2001))
    with window("device", np.full(2000, 7)) as w:
        with w.epoch():
            w.win.Get_accumulate(both[:2000], both[1:], RIGHT)
        assert_array_equal([w.settled(), both.get()[1:]], [np.arange(2000) + 7, [7] * 2000])


@pytest.mark.parametrize(("origin", "target"), [("host", "device"), ("device", "host"), ("device", "async")])
def test_large_transfers_pass_in_chunks(origin, target):
    if target == "async":
        needs_agent()
    values = np.arange(2_300_000 if target == "async" else 300_001)
    source, fetched = KINDS[origin](values), KINDS[origin](0 * values)
    with on_device("create", CupyArray(0 * values, target)) if target == "async" else window(target, 0 * values) as w:
        with w.epoch():
            w.win.Put(source, RIGHT)
            w.win.Flush(RIGHT)
            w.win.Accumulate(source[:300_001], RIGHT)
            w.win.Flush(RIGHT)
            w.win.Rget(fetched, RIGHT).Wait()
            values[:300_001] *= 2
            assert_array_equal(np.asarray(fetched), values)


class ProgramOnDevices(RandomProgram):
    """Each operand lies on the host or on the device, by chance."""

    def __init__(self, seed):
        super().__init__(seed)
        self.places, self.on_host = random.Random(seed + RANK), seed % 4 == 3
        self.flavor = ["create", "dynamic"][seed // 2 % 2]
        self.allocator = "async" if seed % 4 == 1 and ROUTE != "mapped without agent" else "default"

    def expose(self, initial):
        return super().expose(initial) if self.on_host else on_device(self.flavor, NumbaArray(initial, self.allocator))

    def place(self, values):
        return self.places.choice([np.array, CupyArray, Tensor])(values)


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_agree_with_numpy(seed):
    ProgramOnDevices(seed).run(80)


@pytest.mark.parametrize("flavor", ["create", "dynamic"])
def test_ranges_are_checked_on_both_sides(flavor):
    pool = CupyArray(np.zeros(8))
    with on_device(flavor, pool[:4]) as w, locked(w.win, RIGHT):
        with fails_with(MPI.ERR_RMA_RANGE):
            w.win.Put(CupyArray(np.ones(4)), RIGHT, w.at(RIGHT, 1))
        with fails_with(MPI.ERR_BUFFER, "outside the local buffer"):
            w.win.Put([CupyArray(np.ones(4)), 1 << 20, MPI.DOUBLE], RIGHT, w.at(RIGHT))
    assert_array_equal(pool.get(), 0)


def test_operands_on_another_gpu_than_the_window_keep_their_order():
    use_device(RANK + 1)
    far, old = CupyArray(np.full(3, 2)), CupyArray(np.zeros(3, int))
    call("cuCtxPopCurrent")
    near = CupyArray(np.full(3, 5))
    with window("device", np.ones(3, int)) as w:
        with w.epoch():
            w.win.Accumulate(near, RIGHT)
            w.win.Accumulate(far, RIGHT, op=MPI.PROD)
            w.win.Get_accumulate(near, old, RIGHT)
        assert_array_equal(w.settled(), 17)
    use_device(RANK + 1)
    assert_array_equal(old.get(), 12)
    call("cuCtxPopCurrent")


def test_a_transfer_may_span_several_regions():
    memory, fetched = CupyArray(np.zeros(8, int)), CupyArray(np.zeros(8, int))
    with dynamic_over(NumbaArray(np.zeros(8, int), memory=memory.memory)) as w:
        w.win.Attach(memory[:3])
        w.win.Attach(memory[3:])
        with w.epoch("fence"):
            w.win.Accumulate(CupyArray(np.arange(8)), RIGHT, w.at(RIGHT))
            w.win.Get_accumulate(CupyArray(np.arange(8)), fetched, RIGHT, w.at(RIGHT))
    assert_array_equal([2 * fetched.get(), memory.get()], [2 * np.arange(8)] * 2)


@pytest.mark.skipif(ROUTE != "mapped without agent", reason="an agent serves what can't be mapped")
def test_memory_that_nothing_reaches_is_refused():
    with on_device("create", CupyArray(np.zeros(1), "async")) as w, locked(w.win, RIGHT):
        with fails_with(MPI.ERR_UNSUPPORTED_OPERATION, "agent"):
            w.win.Put(CupyArray(np.ones(1)), RIGHT)
