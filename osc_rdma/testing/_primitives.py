"""Checks of a transport's primitives against their contract, with no window above them."""

from __future__ import annotations

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from mpi4py import MPI

from osc_rdma._transports.interface import Atomics, Transport
from osc_rdma.testing._checks import LEFT, RANK, RIGHT, SIZE, WORLD, noise, require_equal, require_permutation
from osc_rdma.testing._probes import PAGE, Probe

_LARGEST = 3 << 20  # more than the buffers of sockets and pipes hold
_HIGHEST, _LOWEST = (1 << 63) - 1, -(1 << 63)
_WORDS = (1, -1, 1 << 31, 1 << 32, -(1 << 32), 0x0123_4567_89AB_CDEF, _HIGHEST, _HIGHEST, _LOWEST, 0)
_ROUNDS, _GUARD = 300, 255


def _sizes(probe: Probe, alignment: int) -> list[int]:
    largest = min(probe.able.max_fragment, _LARGEST)
    wanted = (alignment, 3 * alignment, 7 * alignment, 1001, 4097, 65537, largest)
    return sorted({size - size % alignment for size in wanted if alignment <= size <= largest})


def a_flushed_put_has_written_exactly_its_bytes(probe: Probe) -> None:
    offset = probe.able.put_alignment
    sizes = _sizes(probe, offset)
    memory, places = probe.expose(sizes[-1] + 2 * PAGE)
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
    offset = probe.able.get_alignment
    sizes = _sizes(probe, offset)
    memory, places = probe.expose(sizes[-1] + 2 * PAGE)
    buffer = probe.buffer(memory.size)
    memory[:] = noise(memory.size, RANK)
    WORLD.Barrier()
    for place in places:
        theirs = noise(memory.size, place.rank)
        for size in sizes:
            buffer[:] = 0
            probe.get(buffer[offset:][:size], place.at(3 * offset % PAGE))
            probe.flush()
            expected = np.zeros_like(buffer)
            expected[offset:][:size] = theirs[3 * offset % PAGE :][:size]
            require_equal(buffer, expected, f"the buffer after a get of {size} bytes into index {offset}")
    require_equal(memory, noise(memory.size, RANK), "memory that was only read")


def thousands_of_operations_may_be_pending(probe: Probe) -> None:
    size = 2000 * probe.unit
    memory, places = probe.expose(2 * size)
    buffer = probe.buffer(2 * size)
    memory[:size], buffer[size : 2 * size] = noise(size, RANK), noise(size, RANK, 1)
    WORLD.Barrier()
    for offset in range(0, size, probe.unit):
        probe.get(buffer[offset:][: probe.unit], places[RIGHT].at(offset))
        probe.put(buffer[size + offset :][: probe.unit], places[RIGHT].at(size + offset))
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
    for turn in range(_ROUNDS // 10 if probe.able.needs_target else _ROUNDS):
        guess, swaps = seen, (turn + RANK) % 3 == 0
        seen = probe.compare_swap(places[0], guess, guess + 1) if swaps else probe.fetch_add(places[0], 1)
        if not swaps or seen == guess:
            tickets.append(seen)
            seen += 1
    drawn = require_permutation(tickets)
    require_equal(memory.view(np.int64)[0], drawn if RANK == 0 else 0, "the counter")


def compare_swap_is_atomic_with_the_targets_stores(probe: Probe) -> None:
    """Rank 0 writes one half of a word, while the others count in the other half."""
    if probe.able.put_alignment == 1 and probe.able.atomics is not Atomics.PROCESSOR:  # nothing depends on it then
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
    memory, places = probe.expose(2 * PAGE)
    buffer = probe.buffer(2 * PAGE)
    if RANK == 0:
        while memory.view(np.int64)[0] < SIZE - 1:
            time.sleep(0.001)
    else:
        probe.put(buffer[: probe.unit], places[0].at(PAGE))
        probe.flush()
        probe.get(buffer[: probe.unit], places[0].at(PAGE))
        probe.flush()
        if probe.able.atomics is not Atomics.NONE:
            probe.fetch_add(places[0], 1)
        else:
            buffer.view(np.int64)[0] = SIZE - 1
            probe.put(buffer[: max(probe.unit, 8)], places[0])
            probe.flush()


def overlapping_registrations_end_one_at_a_time(probe: Probe) -> None:
    memory = probe.pages(4 * PAGE)
    shared = memory[2 * PAGE :].view(np.int64)
    mine = [probe.register(memory[first * PAGE : end * PAGE]) for first, end in ((0, 4), (1, 3), (2, 4), (2, 3))]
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
    far, memory, place = (1 << 32) + PAGE, None, None
    has_atomics = probe.able.atomics is not Atomics.NONE
    with contextlib.suppress(OSError, MemoryError, MPI.Exception):
        memory = probe.pages(far + 2 * PAGE if RANK == 0 else 1)
    if not all(WORLD.allgather(memory is not None)) or memory is None:
        return
    with contextlib.suppress(OSError, MemoryError):  # any registration may be refused
        place = probe.register(memory)
    if (place := WORLD.bcast(place)) is None:
        return
    if RANK == 1:
        buffer = probe.buffer(2 * PAGE)
        buffer[: probe.unit] = noise(probe.unit)
        probe.put(buffer[: probe.unit], place.at(far))
        probe.flush()
        probe.get(buffer[PAGE:][: probe.unit], place.at(far))
        probe.flush()
        if has_atomics:
            probe.fetch_add(place.at(far + PAGE), 3)
            probe.compare_swap(place.at(far + PAGE), 3, 4)
        require_equal(buffer[PAGE:][: probe.unit], noise(probe.unit), "bytes read from beyond 4 GiB")
    WORLD.Barrier()
    if RANK == 0:
        require_equal(memory[far:][: probe.unit], noise(probe.unit), "bytes written beyond 4 GiB")
        require_equal(memory[far + PAGE :].view(np.int64)[0], 4 if has_atomics else 0, "a word beyond 4 GiB")
        require_equal(memory[: 3 * PAGE], 0, "the bytes 4 GiB below")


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
    other = Probe(probe.transport)
    other.fetch_add(WORLD.allgather(other.register(memory))[RIGHT], 10)
    other.close()
    require_equal(probe.fetch_add(places[RIGHT], 0), 11, "a word that two instances added to")


def checks(transport: Transport) -> Iterator[tuple[str, Callable[[], None]]]:
    """Those of the abilities that a transport claims, with their labels."""
    able = transport.capabilities
    has_atomics = able.atomics is not Atomics.NONE
    is_claimed = {
        a_flushed_put_has_written_exactly_its_bytes: True,
        a_flushed_get_has_read_exactly_its_bytes: True,
        thousands_of_operations_may_be_pending: True,
        atomics_use_all_64_bits_and_no_more: has_atomics and not able.narrow_swap,
        atomics_are_atomic_with_each_other: has_atomics and not able.narrow_swap,
        compare_swap_is_atomic_with_the_targets_stores: has_atomics and not able.needs_target,
        the_target_need_not_take_part: not able.needs_target,
        overlapping_registrations_end_one_at_a_time: has_atomics,
        offsets_may_pass_32_bits: True,
        any_thread_may_call: has_atomics,
        instances_are_independent: has_atomics,
    }
    for check in filter(is_claimed.get, is_claimed):
        yield f"primitives: {check.__name__}", functools.partial(_run, check, transport)


def _run(check: Callable[[Probe], None], transport: Transport) -> None:
    probe = Probe(transport)
    check(probe)
    probe.close()
