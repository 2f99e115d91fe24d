"""Checks of a Python transport's own methods against the contract of `Transport`, with no window above them."""

from __future__ import annotations

import functools
import mmap
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np
from mpi4py import MPI

from osc_rdma._transports.adapter import check_limits
from osc_rdma._transports.plugin import Transport
from osc_rdma.testing._checks import (
    LEFT,
    RANK,
    RIGHT,
    SIZE,
    WORLD,
    Bytes,
    Failure,
    noise,
    require_equal,
    require_permutation,
)

_T = TypeVar("_T")
_PAGE = mmap.PAGESIZE
_LARGEST = 3 << 20  # more than the buffers of sockets and pipes hold
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)
_HIGHEST, _LOWEST = (1 << 63) - 1, -(1 << 63)
_WORDS = (1, -1, 1 << 31, 1 << 32, -(1 << 32), 0x0123_4567_89AB_CDEF, _HIGHEST, _HIGHEST, _LOWEST, 0)
_ROUNDS, _GUARD = 300, 255


class _Place(NamedTuple):
    rank: int
    address: int
    key: int

    def at(self, offset: int) -> _Place:
        return self._replace(address=self.address + offset)


def _pages(size: int) -> Bytes:
    return np.frombuffer(mmap.mmap(-1, size + -size % _PAGE, mmap.MAP_PRIVATE | _NO_RESERVE), np.uint8)


class Probe:
    """One instance of a transport, called as a window would call it."""

    def __init__(self, kind: type[Transport]) -> None:
        comm = WORLD.Dup()
        self.transport = kind(comm)
        comm.Free()
        check_limits(self.transport)
        self._connected: set[int] = set()
        self._registered: list[tuple[int, Bytes]] = []

    def register(self, memory: Bytes) -> _Place:
        key = self.transport.register(memory.ctypes.data, memory.size)
        if not isinstance(key, int) or not 0 <= key <= _HIGHEST:
            raise Failure(f"register returned {key!r}, which is no integer from 0 to 2**63 - 1")
        if any(bool(other) != bool(key) for other, _ in self._registered):
            raise Failure("register returned 0 for one range and a key for another")
        self._registered.append((key, memory))
        return _Place(RANK, memory.ctypes.data, key)

    def deregister_oldest(self) -> None:
        self.transport.deregister(self._registered[0][0])
        del self._registered[0]

    def expose(self, size: int) -> tuple[Bytes, list[_Place]]:
        """Collective: zeroed memory, and where each rank has its own."""
        memory = _pages(size)
        return memory, WORLD.allgather(self.register(memory))

    def buffer(self, size: int) -> Bytes:
        memory = _pages(size)
        if self.transport.registers_origin:
            self.register(memory)
        return memory

    def sizes(self, alignment: int) -> list[int]:
        largest = min(self.transport.max_fragment, _LARGEST)
        wanted = (alignment, 3 * alignment, 7 * alignment, 1001, 4097, 65537, largest)
        return sorted({size - size % alignment for size in wanted if alignment <= size <= largest})

    def put(self, source: Bytes, to: _Place) -> None:
        self._call(to.rank, lambda: self.transport.put(to.rank, source.data, to.address, to.key))

    def get(self, result: Bytes, at: _Place) -> None:
        self._call(at.rank, lambda: self.transport.get(at.rank, result.data, at.address, at.key))

    def fetch_add(self, word: _Place, value: int) -> int:
        return self._call(word.rank, lambda: self.transport.fetch_add(*word, value))

    def compare_swap(self, word: _Place, expected: int, value: int) -> int:
        return self._call(word.rank, lambda: self.transport.compare_swap(*word, expected, value))

    def flush(self) -> None:
        for rank in self._connected:
            self._call(rank, functools.partial(self.transport.flush, rank), flushing=True)

    def close(self) -> None:
        WORLD.Barrier()
        while self._registered:
            self.deregister_oldest()
        self.transport.close()

    def _call(self, rank: int, primitive: Callable[[], _T], flushing: bool = False) -> _T:
        while True:
            try:
                if rank not in self._connected:
                    self.transport.connect(rank)
                    self._connected.add(rank)
                return primitive()
            except BlockingIOError:
                if not flushing:
                    self.flush()


def a_flushed_put_has_written_exactly_its_bytes(probe: Probe) -> None:
    offset = probe.transport.put_alignment
    sizes = probe.sizes(offset)
    memory, places = probe.expose(sizes[-1] + 2 * _PAGE)
    buffer = probe.buffer(memory.size)
    for distance in range(SIZE):
        for size in sizes:
            memory[:] = _GUARD
            WORLD.Barrier()
            buffer[offset:][:size] = noise(size, RANK)
            probe.put(buffer[offset:][:size], places[(RANK + distance) % SIZE].at(offset))
            probe.flush()
            buffer[:] = 0
            WORLD.Barrier()
            expected = np.full_like(memory, _GUARD)
            expected[offset:][:size] = noise(size, (RANK - distance) % SIZE)
            require_equal(memory, expected, f"memory after a put of {size} bytes at index {offset}")


def a_flushed_get_has_read_exactly_its_bytes(probe: Probe) -> None:
    offset = probe.transport.get_alignment
    sizes = probe.sizes(offset)
    memory, places = probe.expose(sizes[-1] + 2 * _PAGE)
    buffer = probe.buffer(memory.size)
    memory[:] = noise(memory.size, RANK)
    WORLD.Barrier()
    for place in places:
        theirs = noise(memory.size, place.rank)
        for size in sizes:
            buffer[:] = 0
            probe.get(buffer[offset:][:size], place.at(3 * offset % _PAGE))
            probe.flush()
            expected = np.zeros_like(buffer)
            expected[offset:][:size] = theirs[3 * offset % _PAGE :][:size]
            require_equal(buffer, expected, f"the buffer after a get of {size} bytes into index {offset}")
    require_equal(memory, noise(memory.size, RANK), "memory that was only read")


def thousands_of_operations_may_be_pending(probe: Probe) -> None:
    count, transport = 2000, probe.transport
    unit = max(transport.get_alignment, transport.put_alignment)
    size = count * unit
    memory, places = probe.expose(2 * size)
    buffer = probe.buffer(2 * size)
    memory[:size], buffer[size : 2 * size] = noise(size, RANK), noise(size, RANK, 1)
    WORLD.Barrier()
    for offset in range(0, size, unit):
        probe.get(buffer[offset:][:unit], places[RIGHT].at(offset))
        probe.put(buffer[size + offset :][:unit], places[RIGHT].at(size + offset))
    probe.flush()
    require_equal(buffer[:size], noise(size, RIGHT), "what the gets read")
    WORLD.Barrier()
    require_equal(memory[size : 2 * size], noise(size, LEFT, 1), "what the puts wrote")


def atomics_use_all_64_bits_and_no_more(probe: Probe) -> None:
    memory, places = probe.expose(16 * SIZE + 8)
    words = memory.view(np.int64)[: 2 * SIZE + 1]
    words[::2] = 77
    WORLD.Barrier()
    for place in places:
        word, held = place.at(8 + 16 * RANK), 0
        for value in _WORDS:
            require_equal(probe.fetch_add(word, value), held, "the old value from fetch_add")
            held = (held + value - _LOWEST) % (1 << 64) + _LOWEST
        for value in _WORDS:
            for wrong in (held ^ 1, held ^ 1 << 40, held ^ _LOWEST):
                require_equal(probe.compare_swap(word, wrong, 5), held, "the old value from a compare_swap that fails")
            require_equal(
                probe.compare_swap(word, held, value), held, "the old value from a compare_swap that succeeds"
            )
            held = value
        probe.fetch_add(word, _LOWEST + RANK)
    WORLD.Barrier()
    require_equal(words[1::2], _LOWEST + np.arange(SIZE), "the words, with no flush")
    require_equal(words[::2], 77, "the words beside them")


def atomics_are_atomic_with_each_other(probe: Probe) -> None:
    memory, places = probe.expose(8)
    tickets, seen = [], 0
    for turn in range(_ROUNDS):
        guess, swaps = seen, (turn + RANK) % 3 == 0
        seen = probe.compare_swap(places[0], guess, guess + 1) if swaps else probe.fetch_add(places[0], 1)
        if not swaps or seen == guess:
            tickets.append(seen)
            seen += 1
    drawn = require_permutation(tickets)
    require_equal(memory.view(np.int64)[0], drawn if RANK == 0 else 0, "the counter")


def compare_swap_is_atomic_with_the_targets_stores(probe: Probe) -> None:
    """Rank 0 writes one half of a word, while the others count in the other half."""
    if probe.transport.put_alignment == 1:  # nothing depends on it then
        return
    memory, places = probe.expose(16)
    owned, finished = memory.view(np.int32)[int(sys.byteorder == "little") :], memory.view(np.int64)[1:]
    seen = turn = 0
    while RANK == 0 and finished[0] < SIZE - 1:
        owned[0] = turn = (turn + 1) % (1 << 30)
        time.sleep(0.0001)
        require_equal(owned[0], turn, "bytes that only this rank changes")
    if RANK:
        for _ in range(_ROUNDS):
            seen = probe.compare_swap(places[0], seen, seen + 1)
        probe.fetch_add(places[0].at(8), 1)


def the_target_need_not_take_part(probe: Probe) -> None:
    unit = max(probe.transport.get_alignment, probe.transport.put_alignment)
    memory, places = probe.expose(2 * _PAGE)
    buffer = probe.buffer(2 * _PAGE)
    if RANK == 0:
        while memory.view(np.int64)[0] < SIZE - 1:
            time.sleep(0.001)
    else:
        probe.put(buffer[:unit], places[0].at(_PAGE))
        probe.flush()
        probe.get(buffer[:unit], places[0].at(_PAGE))
        probe.flush()
        probe.fetch_add(places[0], 1)


def overlapping_registrations_end_one_at_a_time(probe: Probe) -> None:
    memory = _pages(4 * _PAGE)
    shared = memory[2 * _PAGE :].view(np.int64)
    mine = [probe.register(memory[first * _PAGE : end * _PAGE]) for first, end in ((0, 4), (1, 3), (2, 4), (2, 3))]
    words = WORLD.allgather([place._replace(address=shared.ctypes.data) for place in mine])[RIGHT]
    while words:
        for word in words:
            probe.fetch_add(word, 1)
        WORLD.Barrier()
        probe.deregister_oldest()
        del words[0]
        WORLD.Barrier()
    require_equal(shared[0], 4 + 3 + 2 + 1, "a word that each live registration added to")


def offsets_may_pass_32_bits(probe: Probe) -> None:
    far, place = (1 << 32) + _PAGE, None
    unit = max(probe.transport.get_alignment, probe.transport.put_alignment)
    try:
        memory = _pages(far + 2 * _PAGE if RANK == 0 else 1)
        place = probe.register(memory)
    except (OSError, MemoryError):  # any registration may be refused
        pass
    if (place := WORLD.bcast(place)) is None:
        return
    if RANK == 1:
        buffer = probe.buffer(2 * _PAGE)
        buffer[:unit] = noise(unit)
        probe.put(buffer[:unit], place.at(far))
        probe.flush()
        probe.get(buffer[_PAGE:][:unit], place.at(far))
        probe.flush()
        probe.fetch_add(place.at(far + _PAGE), 3)
        probe.compare_swap(place.at(far + _PAGE), 3, 4)
        require_equal(buffer[_PAGE:][:unit], noise(unit), "bytes read from beyond 4 GiB")
    WORLD.Barrier()
    if RANK == 0:
        require_equal(memory[far:][:unit], noise(unit), "bytes written beyond 4 GiB")
        require_equal(memory[far + _PAGE :].view(np.int64)[0], 4, "a word beyond 4 GiB")
        require_equal(memory[: 3 * _PAGE], 0, "the bytes 4 GiB below")


def any_thread_may_call(probe: Probe) -> None:
    memory, places = probe.expose(8)
    probe.fetch_add(places[RIGHT], 1)
    if threaded := MPI.Query_thread() >= MPI.THREAD_SERIALIZED:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(probe.fetch_add, places[RIGHT], 1).result()
    WORLD.Barrier()
    require_equal(memory.view(np.int64)[0], 1 + threaded, "a word that each thread added to")


def instances_are_independent(probe: Probe) -> None:
    memory, places = probe.expose(8)
    probe.fetch_add(places[RIGHT], 1)
    other = Probe(type(probe.transport))
    other.fetch_add(WORLD.allgather(other.register(memory))[RIGHT], 10)
    other.close()
    require_equal(probe.fetch_add(places[RIGHT], 0), 11, "a word that two instances added to")


CHECKS = (
    a_flushed_put_has_written_exactly_its_bytes,
    a_flushed_get_has_read_exactly_its_bytes,
    thousands_of_operations_may_be_pending,
    atomics_use_all_64_bits_and_no_more,
    atomics_are_atomic_with_each_other,
    compare_swap_is_atomic_with_the_targets_stores,
    the_target_need_not_take_part,
    overlapping_registrations_end_one_at_a_time,
    offsets_may_pass_32_bits,
    any_thread_may_call,
    instances_are_independent,
)


def run(check: Callable[[Probe], None], transport: type[Transport]) -> None:
    probe = Probe(transport)
    check(probe)
    probe.close()
