"""Allocations of shareable memory are aligned, disjoint and zeroed, and their space is used again."""

import ctypes
import itertools
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from osc_rdma._memory import segments
from osc_rdma._memory.heap import Allocation

# Sizes cluster at powers of two, where the kinds and classes of block change.
SIZES = st.integers(0, 3000) | st.builds(
    lambda order, less: (1 << order) - less, st.integers(7, 20), st.integers(-2, 80)
)
ALIGNMENTS = st.sampled_from([1, 64, 64, 128, 4096, 1 << 17])


def contents(block):
    return np.frombuffer(block, "u1")


@given(st.lists(st.tuples(SIZES, ALIGNMENTS, st.booleans()) | st.integers(0), max_size=60))
def test_live_allocations_are_aligned_zeroed_and_keep_their_bytes(steps):
    live = []
    for mark, step in enumerate(steps, start=1):
        if isinstance(step, int):
            if live:
                del live[step % len(live)]
            continue
        size, alignment, zeroed = step
        block = Allocation(size, alignment, zeroed)
        assert (block.size, contents(block).size, block.address % max(alignment, 64)) == (size, size, 0)
        assert not (zeroed and contents(block).any())
        contents(block)[:] = mark
        live.append((block, mark))
    assert all((contents(block) == mark).all() for block, mark in live)
    ranges = sorted((block.address, block.address + max(block.size, 1)) for block, _ in live)
    assert all(end <= start for (_, end), (start, _) in itertools.pairwise(ranges))


@settings(max_examples=20)
@given(st.integers(0, 33_000), st.randoms(use_true_random=True))
def test_cells_stay_apart_while_slabs_fill_and_empty(size, chance):
    live, count = [], 600_000 // (size + 64)
    for _ in range(3):
        live += [Allocation(size) for _ in range(count)]
        assert not any(contents(block).any() for block in live[-count:])
        for block in live:
            contents(block)[:] = 255
        assert np.diff(sorted(block.address for block in live)).min() >= max(size, 1)
        live = chance.sample(live, chance.randrange(count))


@given(SIZES, ALIGNMENTS)
def test_freed_space_is_used_again_and_zeroed(size, alignment):
    addresses = set()
    for _ in range(10):
        block = Allocation(size, alignment).reserve()
        assert not contents(block).any()
        contents(block)[:] = 255
        addresses.add(block.address)
        del block
    assert len(addresses) <= 2


@pytest.mark.parametrize(("size", "error"), [(-1, ValueError), (1 << 60, MemoryError), ((1 << 63) - 1, MemoryError)])
def test_an_impossible_size_is_refused(size, error):
    with pytest.raises(error):
        Allocation(size)


def test_kept_pages_are_zeroed_where_they_are_when_their_block_is_freed():
    """A pipe that has been lent a page stands for a network card that has it registered."""
    vmsplice, (reading, writing) = ctypes.CDLL(None).vmsplice, os.pipe()
    block = Allocation(3 << 20)  # too sparse to stay warm
    address = block.address
    segments.keep_pages(address, 1)
    contents(block)[:8] = 1
    assert vmsplice(writing, (ctypes.c_size_t * 2)(address, 8), 1, 0) == 8
    del block
    block = Allocation(3 << 20)
    segments.keep_pages(address, -1)
    assert (block.address, contents(block)[:8].any()) == (address, False)
    contents(block)[:8] = 2
    assert os.read(reading, 8) == bytes([2] * 8)
    os.close(reading)
    os.close(writing)


@pytest.mark.parametrize("alignment", [4 << 20, 8 << 20])
def test_an_empty_block_with_a_segment_of_its_own_gives_that_back(alignment):
    blocks = [Allocation(0, alignment, for_window=True) for _ in range(8)]
    last_bytes = [block.address - 1 for block in blocks]
    assert all(segments.segment_of(address, 1) for address in last_bytes)
    del blocks
    assert not any(segments.segment_of(address, 1) for address in last_bytes)
