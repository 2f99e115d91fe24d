"""A flattened datatype packs the same bytes as `MPI.Datatype.Pack`, for random nests of all constructors."""

import math

import numpy as np
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from mpi4py import MPI

from osc_rdma._datatypes.flatten import flatten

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
        layout = flatten(datatype, MPI.COMM_SELF)
        assert (layout.size, layout.extent) == (datatype.size, datatype.extent)
        assert layout.pack(address, count, step) == expected
    finally:
        for each in made:
            each.Free()


def test_datatypes_share_a_layout_only_if_they_were_made_alike():
    def layout(basic, starts, extent):
        part = basic.Create_subarray([4, 4], [2, 2], starts)
        datatype = part.Create_resized(0, extent).Commit()
        try:
            return flatten(datatype, MPI.COMM_SELF)
        finally:
            part.Free()
            datatype.Free()

    usual = layout(MPI.INT, [0, 1], 64)
    assert layout(MPI.INT, [0, 1], 64) is usual
    others = [layout(MPI.FLOAT, [0, 1], 64), layout(MPI.INT, [1, 0], 64), layout(MPI.INT, [0, 1], 128)]
    assert all(other is not usual for other in others)
