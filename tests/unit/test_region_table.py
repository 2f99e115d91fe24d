"""The region table answers as a sorted list of ranges does, through splits of its leaves and growth."""

import bisect
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from osc_rdma._memory.region_table import RegionTable


class Mirrored:
    """Makes each change to a table and to a model, and compares their answers."""

    def __init__(self, table):
        self.table, self.bases, self.sizes = table, [], {}

    def add(self, base, size):
        below = bisect.bisect_left(self.bases, base + size)
        free = not below or self.bases[below - 1] + self.sizes[self.bases[below - 1]] <= base
        assert self.table.add(base, size) == free
        if free:
            self.bases.insert(below, base)
            self.sizes[base] = size

    def discard(self, base):
        assert self.table.discard(base) == (base in self.sizes)
        if self.sizes.pop(base, None):
            del self.bases[bisect.bisect_left(self.bases, base)]

    def find(self, address):
        base = self.bases[index - 1] if (index := bisect.bisect_right(self.bases, address)) else None
        holds = base is not None and address < base + self.sizes[base]
        assert self.table.find(address) == ((base, self.sizes[base]) if holds else None)

    def find_all_edges(self):
        for base, size in self.sizes.items():
            for address in (base - 1, base, base + size - 1, base + size):
                self.find(address)


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 40), st.integers(1, 8)), max_size=60))
def test_ranges_are_exact_and_never_overlap(steps):
    mirrored = Mirrored(RegionTable())
    for adds, base, size in steps:
        mirrored.add(base, size) if adds else mirrored.discard(base)
    for address in range(-1, 50):
        mirrored.find(address)


@settings(max_examples=25)
@given(st.integers(0), st.sampled_from([1, 4096, 1 << 33]), st.sampled_from([list, sorted, lambda x: sorted(x)[::-1]]))
def test_thousands_of_ranges_come_and_go_in_any_order(seed, scale, arrange):
    chance, mirrored = random.Random(seed), Mirrored(RegionTable())
    for _ in range(2):
        for base in arrange(chance.sample(range(30_000), 3000)):
            mirrored.add(scale * base, scale * chance.randint(1, 6))
        mirrored.find_all_edges()
        first, count = chance.randrange(1000), chance.randrange(3000)
        for base in mirrored.bases[first : first + count] + chance.sample(mirrored.bases, 500):  # empties whole leaves
            mirrored.discard(base)
            mirrored.find(base)
        mirrored.find_all_edges()
    for base in arrange(list(mirrored.bases)):
        mirrored.discard(base)
    mirrored.add(5, 5)
    mirrored.find_all_edges()


@given(st.integers(0, 5))
def test_a_table_that_cannot_grow_stays_readable_and_grows_later(blocks):
    def make(size):
        if next(allowance, None) is None:
            raise MemoryError
        return bytearray(size), 0

    allowance = iter(range(blocks))
    mirrored = Mirrored(RegionTable(0, make))
    with pytest.raises(MemoryError):
        for base in range(0, 10_000, 2):
            mirrored.add(base, 1)
    mirrored.find_all_edges()
    for held in mirrored.bases[:1]:
        mirrored.add(held, 1)
    allowance = iter(range(1))
    mirrored.add(base, 1)
    mirrored.find_all_edges()
