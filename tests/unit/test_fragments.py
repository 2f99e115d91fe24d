"""Splitting a transfer to fit a transport's limits loses no byte, and takes no more than it must."""

from types import SimpleNamespace

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st
from mpi4py import MPI

from osc_rdma._core.protocols.fragments import Fragments, pool_for
from osc_rdma._system.wait import Progress
from osc_rdma._transports.interface import UNREGISTERED, Capabilities, Reach, Transport
from osc_rdma._transports.python_endpoint import PythonEndpoint
from osc_rdma.testing import _endpoints

MEMORY = np.random.default_rng(0).integers(0, 256, 1 << 16, "u1")
MIDDLE = MEMORY.size // 2
PAGE, WORD = 4096, 8


class Limited(Transport):
    def __init__(self, capabilities):
        super().__init__(Progress())
        self.capabilities, self.registered = capabilities, []

    def register(self, memory):
        self.registered.append(range(memory.address, memory.address + memory.size))
        return UNREGISTERED


class Recorder(PythonEndpoint):
    """Its target is `memory`, at the address `base`. Bytes move only at a flush."""

    def __init__(self, transport, base):
        super().__init__(transport, 0)
        self.base, self.memory = base, MEMORY.copy()
        self.fragments, self.swapped, self.pending = [], set(), []

    def at(self, address, size):
        return self.memory[address - self.base :][:size]

    def record(self, local, address):
        self.fragments.append(SimpleNamespace(address=address, size=len(local), local=MPI.Get_address(local)))
        return self.at(address, len(local)).data

    def write(self, source, address, key, runs, tracked):
        self.pending.append((self.record(source, address), source))

    def read(self, result, address, key, runs, tracked):
        self.pending.append((result, self.record(result, address)))

    def complete(self, local):
        while self.pending:
            to, source = self.pending.pop()
            to[:] = source

    def swap(self, address, key, expected, value):
        self.swapped.add(address)
        word = self.at(address, WORD).view("i8")
        old = int(word[0])
        word[0] = value if old == expected else old
        return old


def limits(get_alignment, put_alignment, extra, registers_origin):
    return Capabilities(
        Reach.ANY,
        strides=False,
        get_alignment=get_alignment,
        put_alignment=put_alignment,
        max_fragment=max(get_alignment, put_alignment) + extra,
        registers_origin=registers_origin,
    )


ALIGNMENTS = st.sampled_from([1, 2, 4, 8, 64, 4096])
LIMITS = st.builds(limits, ALIGNMENTS, ALIGNMENTS, st.integers(0, 5000), st.booleans())
BASES = st.sampled_from([0, (1 << 32) - PAGE])
STARTS = st.integers(0, 200) | st.integers(PAGE - 200, PAGE + 200)
SIZES = st.integers(1, 9000)
SKEWS = st.just(0) | st.integers(0, 70)


def transfer(move, able, base, start, size, skew):
    """Put or get with the bytes `skew` past a page boundary of an origin's buffer. Return the target and the buffer."""
    buffer = np.zeros(size + skew + 2 * PAGE, "u1")
    buffer = buffer[-buffer.ctypes.data % PAGE :]
    buffer[skew:][:size] = ~MEMORY[start:][:size]
    target = Recorder(Limited(able), base)
    endpoint = Fragments(target, pool_for(target.transport))
    move(endpoint, (base, 0, 0), start, buffer[skew:][:size].data)
    _endpoints.flush(endpoint)
    return target, buffer


def assert_fewest_lawful_fragments(target, alignment, units):
    able, fragments = target.transport.capabilities, target.fragments
    assert [unit for each in fragments for unit in range(each.address, each.address + each.size, alignment)] == units
    assert len(fragments) == -(-len(units) // (able.max_fragment // alignment))
    for each in fragments:
        assert 0 < each.size <= able.max_fragment
        assert each.size % alignment == each.local % alignment == 0
        if able.registers_origin:
            assert any(
                each.local in held and each.local + each.size <= held.stop for held in target.transport.registered
            )


@given(LIMITS, BASES, STARTS, SIZES, SKEWS)
@example(limits(8, 8, 100, False), 0, 64, 1024, 0)
def test_a_get_reads_the_aligned_units_that_it_touches_and_gives_only_its_bytes(able, base, start, size, skew):
    target, buffer = transfer(_endpoints.get, able, base, start, size, skew)
    expected = np.zeros_like(buffer)
    expected[skew:][:size] = MEMORY[start:][:size]
    assert np.array_equal(buffer, expected)
    touched = {byte - byte % able.get_alignment for byte in range(base + start, base + start + size)}
    assert_fewest_lawful_fragments(target, able.get_alignment, sorted(touched))


@given(LIMITS, BASES, STARTS, SIZES, SKEWS)
@example(limits(8, 8, 100, False), 0, 64, 1024, 0)
def test_a_put_writes_the_aligned_units_within_it_and_swaps_in_the_rest(able, base, start, size, skew):
    target, _ = transfer(_endpoints.put, able, base, start, size, skew)
    expected = MEMORY.copy()
    expected[start:][:size] ^= 255
    assert np.array_equal(target.memory, expected)
    alignment, written = able.put_alignment, range(base + start, base + start + size)
    units = [unit for unit in written if unit % alignment == 0 and unit + alignment <= written.stop]
    assert_fewest_lawful_fragments(target, alignment, units)
    edges = set(written) - {byte for unit in units for byte in range(unit, unit + alignment)}
    assert target.swapped == {byte - byte % WORD for byte in edges}
