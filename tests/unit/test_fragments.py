"""Splitting a transfer to fit a transport's limits loses no byte, and takes no more than it must."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from osc_rdma._transports.aligned import aligned_middle, fragments

from osc_rdma._datatypes.layout import Layout

STARTS = st.integers(0, 200) | st.integers((1 << 32) - 200, (1 << 32) + 200)
ALIGNMENTS = st.sampled_from([1, 2, 4, 8, 64, 4096])
MEMORY = np.random.default_rng(0).integers(0, 256, 1 << 16, "u1")
MIDDLE = MEMORY.size // 2


@given(STARTS, st.integers(0, 9000), ALIGNMENTS, st.integers(0, 5000))
def test_fragments_are_the_aligned_units_that_the_range_touches(start, size, alignment, extra):
    largest = alignment + extra
    pieces = list(fragments(start, start + size, alignment, largest))
    units = [unit for low, high in pieces for unit in range(low, high, alignment)]
    assert units == sorted({byte - byte % alignment for byte in range(start, start + size)})
    assert all(0 < high - low <= largest and high % alignment == 0 for low, high in pieces)
    assert all(high - low + alignment > largest for low, high in pieces[:-1])


@given(STARTS, st.integers(0, 9000), ALIGNMENTS)
def test_the_middle_is_the_aligned_units_that_lie_within_the_range(start, size, alignment):
    end = start + size
    whole = [unit for unit in range(start, end - alignment + 1) if unit % alignment == 0]
    assert aligned_middle(start, end, alignment) == ((whole[0], whole[-1] + alignment) if whole else (end, end))


RUNS = st.tuples(st.integers(-500, 500), st.integers(1, 40), st.integers(1, 12), st.integers(-50, 50))


@given(st.lists(RUNS, min_size=1, max_size=80), st.integers(-300, 300), st.integers(0, 4), st.integers(1, 3000))
def test_runs_pack_alike_in_steps_of_any_size(runs, extent, count, step):
    item = [
        offset + block * stride + np.arange(size) for offset, size, blocks, stride in runs for block in range(blocks)
    ]
    indices = MIDDLE + extent * np.arange(count)[:, None] + np.concatenate(item)
    layout = Layout.of_runs(np.array(runs, "i8"), extent, (0, 0), None)
    assert layout.pack(MEMORY.ctypes.data + MIDDLE, count, step) == MEMORY[indices].tobytes()


@given(st.lists(st.integers(-500, 500), max_size=200), st.integers(1, 20), st.integers(1, 50))
def test_listed_blocks_pack_alike_in_any_whole_number_at_a_time(offsets, length, blocks):
    offsets = np.array(offsets, "i8")
    packed = Layout.of_offsets(offsets, length, (0, 0)).pack(MEMORY.ctypes.data + MIDDLE, 1, blocks * length)
    assert packed == MEMORY[MIDDLE + offsets[:, None] + np.arange(length)].tobytes()
