"""Fit any put or get to the limits that a plug-in transport declares.

Gets are widened to the alignment, through a pool of fragments. Puts never are: their unaligned edges are merged into
whole words by compare-and-swap, which leaves a neighbour's bytes alone even while those are being written.
"""

from __future__ import annotations

import mmap
import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

from mpi4py import MPI

from osc_rdma._datatypes.runs import Runs, blocks
from osc_rdma._memory.registration import Registration, Registrations, whole_pages
from osc_rdma._system import wait
from osc_rdma._system.errors import Error, as_error, lost
from osc_rdma._system.guard import Guard
from osc_rdma._transports.base import Transport

_T = TypeVar("_T")
_POOL, _PAGE, _WORD = 1 << 20, 4096, 8


def fragments(start: int, end: int, alignment: int, largest: int) -> Iterator[tuple[int, int]]:
    """Cover `start` to `end` with aligned ranges of at most `largest` bytes, which reach no further than they must."""
    step, last = largest - largest % alignment, end + -end % alignment
    for first in range(start - start % alignment, last, step) if start < end else ():
        yield first, min(first + step, last)


def aligned_middle(start: int, end: int, alignment: int) -> tuple[int, int]:
    """The largest aligned range within `start` to `end`; an empty one at `end` if there is none."""
    first, last = start + -start % alignment, end - end % alignment
    return (first, last) if first < last else (end, end)


def check_limits(transport: Transport) -> None:
    """Raise unless some fragment satisfies all that the transport declares."""
    for alignment in (transport.get_alignment, transport.put_alignment):
        if alignment.bit_count() != 1 or not 0 < alignment <= min(_PAGE, transport.max_fragment):
            allowed = f"a power of two up to {_PAGE}, and up to its largest fragment of {transport.max_fragment} bytes"
            raise Error(MPI.ERR_OTHER, f"transport {transport.name} declares the alignment {alignment}, not {allowed}")


class Aligned:
    """A `Carrier` on a `Transport`."""

    def __init__(self, transport: Transport, watch: wait.Watch) -> None:
        self.name, self._transport, self._watch = transport.name, transport, watch
        self._lock = Guard(watch, reentrant=True)  # a signal handler must not find the pool, or the plug-in, in use
        self.registrations = Registrations(self._register, self._deregister, whole_pages, self._lock)
        self._exposed: dict[int, Registration] = {}
        self._connected: set[int] = set()
        self._pending: dict[int, list[tuple[memoryview, memoryview]]] = {}  # by rank: copies to make after its flush
        self._pool: memoryview | None = None
        self._pooled = 0

    def expose(self, role: int, address: int, size: int) -> int:
        check_limits(self._transport)  # not in the constructor, whose failure would leave the transport open
        if role in self._exposed:
            self.registrations.release(self._exposed.pop(role))
        if not size:
            return 0
        self._exposed[role] = self.registrations.acquire(address, size)
        return self._exposed[role].key

    def open_regions(self) -> None:
        """A plug-in's registrations need no preparing."""

    def put(self, rank: int, source: memoryview, address: int, key: int, runs: Runs | None) -> None:
        with self._lock:
            for piece, start in _pieces(source, address, runs):
                self._put_block(rank, piece, start, key)

    def get(self, rank: int, result: memoryview, address: int, key: int, runs: Runs | None) -> None:
        with self._lock:
            for piece, start in _pieces(result, address, runs):
                self._get_block(rank, piece, start, key)

    def fetch_add(self, rank: int, address: int, key: int, value: int) -> int:
        return self._call(rank, lambda: self._transport.fetch_add(rank, address, key, value))

    def compare_swap(self, rank: int, address: int, key: int, expected: int, value: int) -> int:
        return self._call(rank, lambda: self._transport.compare_swap(rank, address, key, expected, value))

    def flush(self, rank: int, local: bool) -> None:
        with self._lock:
            if rank in self._pending:
                self._call(rank, lambda: self._transport.flush(rank), retry=False)
                for result, fragment in self._pending.pop(rank):
                    result[:] = fragment

    def close(self) -> None:
        with self._lock:
            try:
                self.registrations.clear()
            finally:
                self._transport.close()
            self._pool = None

    def _put_block(self, rank: int, source: memoryview, start: int, key: int) -> None:
        alignment, end = self._transport.put_alignment, start + len(source)
        first, last = aligned_middle(start, end, alignment)
        for word, _ in (*fragments(start, first, _WORD, _WORD), *fragments(last, end, _WORD, _WORD)):
            low, high = max(word, start), min(word + _WORD, end)
            self._merge(rank, word, key, low - word, source[low - start : high - start])
        direct = self._is_direct(source[first - start :], alignment)
        for low, high in fragments(first, last, alignment, self._largest(direct)):
            fragment = source[low - start : high - start]
            if not direct:
                fragment, data = self._take(high - low), fragment
                fragment[:] = data
            self._begin(self._transport.put, rank, fragment, low, key)

    def _get_block(self, rank: int, result: memoryview, start: int, key: int) -> None:
        alignment, end = self._transport.get_alignment, start + len(result)
        direct = self._is_direct(result, alignment) and not (start | end) % alignment
        for low, high in fragments(start, end, alignment, self._largest(direct)):
            first, last = max(low, start), min(high, end)
            wanted = result[first - start : last - start]
            fragment = wanted if direct else self._take(high - low)
            self._begin(self._transport.get, rank, fragment, low, key)
            if not direct:
                self._pending[rank].append((wanted, fragment[first - low : last - low]))

    def _merge(self, rank: int, word: int, key: int, offset: int, data: memoryview) -> None:
        seen, expected = 0, None
        while seen != expected:
            expected = seen
            merged = bytearray(expected.to_bytes(_WORD, sys.byteorder, signed=True))
            merged[offset : offset + len(data)] = data
            seen = self.compare_swap(rank, word, key, expected, int.from_bytes(merged, sys.byteorder, signed=True))

    def _is_direct(self, local: memoryview, alignment: int) -> bool:
        return not self._transport.registers_origin and (alignment == 1 or not MPI.Get_address(local) % alignment)

    def _largest(self, direct: bool) -> int:
        return self._transport.max_fragment if direct else min(self._transport.max_fragment, _POOL // 4)

    def _take(self, size: int) -> memoryview:
        """A fragment of the pool. It is free again once everything has been flushed."""
        if self._pool is None:
            pool = memoryview(mmap.mmap(-1, _POOL, mmap.MAP_PRIVATE))
            if self._transport.registers_origin:
                self.registrations.acquire(MPI.Get_address(pool), _POOL)
            self._pool = pool
        if self._pooled + size > _POOL or not self._pending:
            self._flush_all()
            self._pooled = 0
        start = self._pooled
        self._pooled += size + -size % max(self._transport.get_alignment, self._transport.put_alignment)
        return self._pool[start : start + size]

    def _flush_all(self) -> None:
        for rank in list(self._pending):
            self.flush(rank, False)

    def _begin(
        self, move: Callable[[int, memoryview, int, int], None], rank: int, local: memoryview, address: int, key: int
    ) -> None:
        self._call(rank, lambda: move(rank, local, address, key))
        self._pending.setdefault(rank, [])

    def _call(self, rank: int, primitive: Callable[[], _T], retry: bool = True) -> _T:
        def attempt() -> tuple[_T] | None:
            try:
                if rank not in self._connected:
                    self._transport.connect(rank)
                    self._connected.add(rank)
                return (primitive(),)
            except BlockingIOError:
                if retry:
                    self._flush_all()
                return None

        with self._lock:
            try:
                return (attempt() or wait.until(attempt, self._watch, rank))[0]
            except ConnectionError as error:
                raise lost(rank, f"transport {self.name}: {error}") from error
            except OSError as error:
                raise Error(as_error(error).Get_error_class(), f"transport {self.name}: {error}") from error

    def _register(self, address: int, size: int) -> int:
        try:
            return self._transport.register(address, size)
        except (OSError, MemoryError) as error:
            raise Error(MPI.ERR_NO_MEM, f"transport {self.name} cannot register {size} bytes: {error}") from error

    def _deregister(self, key: int) -> None:
        self._transport.deregister(key)


def _pieces(packed: memoryview, address: int, runs: Runs | None) -> Iterator[tuple[memoryview, int]]:
    if runs is None:
        yield packed, address
        return
    done = 0
    for offset, length in zip(*(column.tolist() for column in blocks(runs)), strict=True):
        yield packed[done : done + length], address + offset
        done += length
