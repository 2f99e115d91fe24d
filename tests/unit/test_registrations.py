"""Registrations cover whole pages, are shared, and end with their last reference."""

import contextlib
import functools
import itertools
import mmap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from osc_rdma._transports.interface import Registration
from osc_rdma._transports.registrations import Registrations, whole_pages

PAGE = mmap.PAGESIZE
NEAR_PAGES = st.builds(lambda page, offset: page * PAGE + offset, st.integers(1, 3), st.integers(-2, 2))
RANGES = st.tuples(NEAR_PAGES, NEAR_PAGES | st.integers(1, 4))


def pages_of(address, size):
    return range(address // PAGE, (address + size - 1) // PAGE + 1)


class Device:
    def __init__(self):
        self.live, self.keys, self.refuses = {}, itertools.count(1), False

    def register(self, address, size):
        if self.refuses:
            raise MemoryError
        self.live[key := next(self.keys)] = pages_of(address, size)
        return Registration(key, functools.partial(self.live.pop, key))


@given(st.integers(0, 1 << 56) | NEAR_PAGES, st.integers(1, 1 << 40) | NEAR_PAGES)
def test_a_range_is_widened_to_the_pages_that_it_touches(address, size):
    pages = pages_of(address, size)
    assert whole_pages(address, size) == (pages.start * PAGE, len(pages) * PAGE)


@given(st.lists(st.tuples(RANGES, st.booleans()) | st.integers(0), max_size=50))
def test_exactly_the_pages_of_held_ranges_are_registered_once_each(steps):
    device, held = Device(), []
    cache = Registrations(device.register, contextlib.nullcontext())
    for step in steps:
        if isinstance(step, tuple):
            wanted, device.refuses = step
            if device.refuses and pages_of(*wanted) not in device.live.values():
                with pytest.raises(MemoryError):
                    cache.acquire(whole_pages(*wanted))
            else:
                held.append((cache.acquire(whole_pages(*wanted)), pages_of(*wanted)))
        elif held:
            held.pop(step % len(held))[0].release()
        assert device.live == {registration.key: pages for registration, pages in held}
        assert len(set(device.live.values())) == len(device.live)
    cache.clear()
    assert not device.live
