"""A decoded datatype packs the same bytes as `MPI.Datatype.Pack` or NumPy, for random nests of all constructors."""

import math

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from mpi4py import MPI
from support.nests import random_nest

from osc_rdma._datatypes.decoding import decode

BASIC = ("BYTE", "SHORT", "INT", "DOUBLE", "C_DOUBLE_COMPLEX", "SHORT_INT", "DOUBLE_INT")
MEMORY = np.random.default_rng(0).integers(0, 256, 1 << 22, "u1")
OPEN_MPI, INTEL_MPI = (MPI.get_vendor()[0] == name for name in ("Open MPI", "Intel MPI"))
MIDDLE = MEMORY.size // 2
COUNTS, PLACES, BYTES = st.integers(0, 4), st.integers(-6, 6), st.integers(-100, 100)
ORDERS = st.sampled_from([MPI.ORDER_C, MPI.ORDER_FORTRAN])


def steps_forward_or_far(stride):
    """Open MPI packs a vector whose stride is -1 byte as if it were contiguous."""
    return stride != -1


@st.composite
def lists_of(draw, *columns):
    rows = draw(st.lists(st.tuples(*columns), min_size=1, max_size=4))
    return tuple(map(list, zip(*rows, strict=True)))


@st.composite
def subarrays(draw):
    sizes = draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    subsizes = [draw(st.integers(1, size)) for size in sizes]
    starts = [draw(st.integers(0, size - part)) for size, part in zip(sizes, subsizes, strict=True)]
    return sizes, subsizes, starts, draw(ORDERS)


@st.composite
def darrays(draw):
    default = MPI.DISTRIBUTE_DFLT_DARG
    whole = st.tuples(st.just(MPI.DISTRIBUTE_NONE), st.just(default), st.just(1))
    block = st.tuples(st.just(MPI.DISTRIBUTE_BLOCK), st.sampled_from([default, 7]), st.integers(1, 3))
    cyclic = st.tuples(st.just(MPI.DISTRIBUTE_CYCLIC), st.sampled_from([default, 2, 3]), st.integers(1, 3))
    axes = 1 if INTEL_MPI else 2  # it takes the wrong elements from some arrays of two
    kinds, lengths, grid = zip(*draw(st.lists(whole | block | cyclic, min_size=1, max_size=axes)), strict=True)
    sizes, ranks = [draw(st.integers(1, 7)) for _ in grid], math.prod(grid)
    return ranks, draw(st.integers(0, ranks - 1)), sizes, kinds, lengths, grid, draw(ORDERS)


ARGUMENTS = {
    "Dup": st.just(()),
    "Create_contiguous": st.tuples(COUNTS),
    "Create_vector": st.tuples(COUNTS, COUNTS, PLACES),
    "Create_hvector": st.tuples(COUNTS, COUNTS, BYTES.filter(steps_forward_or_far)),
    "Create_indexed": lists_of(COUNTS, PLACES),
    "Create_hindexed": lists_of(COUNTS, BYTES),
    "Create_indexed_block": st.tuples(COUNTS, st.lists(PLACES, min_size=1, max_size=4)),
    "Create_hindexed_block": st.tuples(COUNTS, st.lists(BYTES, min_size=1, max_size=4)),
    "Create_resized": st.tuples(BYTES, st.integers(1, 100)),
    "Create_subarray": subarrays(),
    "Create_darray": darrays(),
}


def recipes(depth):
    """A basic type's name, or a constructor with its arguments and the recipes of its parts."""
    if not depth:
        return st.sampled_from(BASIC)
    part = recipes(depth - 1)
    derived = [st.tuples(st.just(name), arguments, st.tuples(part)) for name, arguments in ARGUMENTS.items()]
    structs = lists_of(COUNTS, BYTES, part).map(lambda columns: ("Create_struct", columns[:2], columns[2]))
    return st.one_of(recipes(0), *derived, structs)


def build(recipe, made):
    if isinstance(recipe, str):
        return getattr(MPI, recipe)
    constructor, arguments, parts = recipe
    parts = [build(part, made) for part in parts]
    assume(all(part.size for part in parts))  # MPIs disagree with themselves on the bounds of an empty part
    if constructor == "Create_struct":
        made.append(MPI.Datatype.Create_struct(*arguments, parts))
    else:
        assume(constructor != "Create_vector" or steps_forward_or_far(arguments[2] * parts[0].extent))
        # Open MPI also misplaces blocks in nests of items that overlap each other.
        assume(not (OPEN_MPI and constructor == "Create_resized" and arguments[1] < parts[0].true_extent))
        # Intel MPI packs a vector as if it were contiguous when its stride in bytes equals its block's count of items.
        assume(not (INTEL_MPI and constructor == "Create_hvector" and arguments[1] == arguments[2]))
        made.append(getattr(parts[0], constructor)(*arguments))
    return made[-1]


@settings(max_examples=500, derandomize=OPEN_MPI or INTEL_MPI)  # new cases would find their faults, not ours
@given(recipes(3), st.integers(1, 3), st.integers(1, 300))
def test_any_datatype_packs_as_the_mpi_packs_it(recipe, count, step):
    made = []
    try:
        datatype = build(("Dup", (), [recipe]), made).Commit()
        low, extent = datatype.Get_true_extent()
        assume(datatype.extent > 0 and abs(low) + extent + count * datatype.extent < MIDDLE)
        address, expected = MEMORY.ctypes.data + MIDDLE, bytearray(count * datatype.size)
        datatype.Pack(MPI.buffer.fromaddress(address, count * datatype.extent), expected, 0, MPI.COMM_SELF)
        layout = decode(datatype, MPI.COMM_SELF)
        assert (layout.size, layout.extent) == (datatype.size, datatype.extent)
        assert layout.pack(address, count, step) == expected
    finally:
        for each in made:
            each.Free()


def packed(datatype, count=1, step=1 << 20):
    """What our layout packs from the middle of the memory. It frees the datatype first."""
    layout = decode(datatype.Commit(), MPI.COMM_SELF)
    datatype.Free()
    return layout.pack(MEMORY.ctypes.data + MIDDLE, count, step)


def test_large_nests_pack_what_numpy_selects_in_steps_of_any_size():
    rng = np.random.default_rng(1)
    for _ in range(400):
        basic = (MPI.BYTE, MPI.SHORT, MPI.INT, MPI.DOUBLE)[rng.integers(4)]
        nest, count = random_nest(rng, basic, rng.integers(1, 5), 3000), int(rng.choice([1, 2, 20]))
        elements = MEMORY[MIDDLE:].view(f"u{basic.size}")
        count = min(count, len(elements) // nest.extent)
        assert packed(nest.datatype, count, int(2 ** rng.uniform(2, 17))) == elements[nest.row(count)].tobytes()


@given(
    st.lists(
        st.tuples(st.integers(-500, 500), st.integers(1, 40), st.integers(1, 12), st.integers(-50, 50)), min_size=1
    ),
    st.integers(-300, 300),
    st.integers(0, 40),
    st.integers(1, 3000),
)
def test_blocks_may_overlap_and_step_backwards(runs, extent, count, step):
    parts = [MPI.BYTE.Create_hvector(blocks, size, stride) for _, size, blocks, stride in runs]
    whole = MPI.Datatype.Create_struct([1] * len(runs), [run[0] for run in runs], parts)
    item = [start + block * stride + np.arange(size) for start, size, blocks, stride in runs for block in range(blocks)]
    indices = MIDDLE + extent * np.arange(count)[:, None] + np.concatenate(item)
    assert packed(whole.Create_resized(0, extent), count, step) == MEMORY[indices].tobytes()
    for each in (whole, *parts):
        each.Free()


@pytest.mark.parametrize("length", [1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33])
def test_listed_blocks_of_every_small_length(length):
    offsets = np.random.default_rng(length).integers(-5000, 5000, 200)
    expected = MEMORY[MIDDLE + offsets[:, None] + np.arange(length)].tobytes()
    assert packed(MPI.BYTE.Create_hindexed_block(length, offsets.tolist()), step=700) == expected


def nested(datatype, levels, wrap):
    for level in range(levels):
        inner, datatype = datatype, wrap(datatype, level)
        inner.Free()
    return datatype


def test_a_nest_may_be_deeper_than_pythons_stack():
    def wrap(inner, level):
        return MPI.Datatype.Create_struct([1, 1], [2, 0], [inner, MPI.BYTE])

    assert packed(nested(MPI.BYTE.Dup(), 1200, wrap), step=50) == MEMORY[MIDDLE:][2400::-2].tobytes()


def test_a_part_that_is_used_twice_is_decoded_once():
    def wrap(inner, level):
        return MPI.Datatype.Create_struct([1, 1], [0, 3 << level], [inner, inner])

    levels = 12 if OPEN_MPI else 19  # it copies each part, in its own description too
    assert packed(nested(MPI.BYTE.Dup(), levels, wrap)) == MEMORY[MIDDLE:][: 3 << levels : 3].tobytes()


def test_repetition_costs_nothing():
    def wrap(inner, level):
        return inner.Create_hvector(1000, 1, inner.extent + 1)

    datatype = nested(MPI.BYTE.Dup(), 5, wrap).Commit()
    assert decode(datatype, MPI.COMM_SELF).size == 1000**5
    datatype.Free()
