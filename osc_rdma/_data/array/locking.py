"""`GlobalArray.lock`: the array's fair mutex, and a bit for each row.

The bits lie in a table at the end of the memory of the rank that has the row's first element. A caller waits for a bit
only while all that it has taken in this call are lower, so calls can't deadlock on each other.

Once any rank has locked a row, the holder of the mutex takes all bits too. A mark in the last word of each rank's
memory tells it so. Ranks write those only under the mutex.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from osc_rdma._core.sync.locks import Locks
from osc_rdma._data.array.distribution import Distribution
from osc_rdma._data.array.indexing import Index
from osc_rdma._data.array.writing import Alias
from osc_rdma._data.ranks import RankOwners
from osc_rdma._system.errors import Error
from osc_rdma._system.package_lock import locked_methods
from osc_rdma._system.signals import Deferral
from osc_rdma._system.wait import until

_Bits = dict[int, int]  # a mask for each word, which is numbered over the memories of all ranks; in rising order

_WORD = np.dtype(np.uint64)
_FEW_ROWS = 1 << 19  # of a block: they take a table of 64 KiB
_BYTES_A_BIT = 128  # in a block with more rows, where short ones share a bit
_BEING_MARKED, _MARKED = 1, 2


def with_table(size: int, distribution: Distribution, rank: int) -> int:
    """The size of a rank's memory, from that without the table and the mark."""
    words = _table_form(distribution, distribution.parts_of(rank)[0])[0]
    return size + -size % _WORD.itemsize + (words + 1) * _WORD.itemsize


def _table_form(distribution: Distribution, part: int) -> tuple[int, int]:
    """For a part of the rows: its table's words, and the shift from a row to its bit."""
    start, stop = distribution.starts[0][part : part + 2].tolist()
    row_bytes = math.prod(distribution.shape[1:]) // math.prod(distribution.grid[1:]) * distribution.dtype.itemsize
    shift = 0
    while stop - start >> shift > _FEW_ROWS and row_bytes << shift < _BYTES_A_BIT:
        shift += 1
    return (stop - start >> shift) // 64 + 1, shift


@locked_methods
class ArrayLocks:
    """The bodies of generators run without the package lock, so they leave all work to other methods."""

    def __init__(self, distribution: Distribution, owners: RankOwners) -> None:
        self._distribution, self._owners, self._domain = distribution, owners, owners.domain
        self._locks, self._thread_lock, self._depth = Locks(owners.domain), threading.RLock(), 0
        self._mutex_holder = 0  # a thread
        self._held: dict[int, _Bits] = {}  # by thread
        self.wait_for_releases = self._locks.wait_for_releases

    @contextlib.contextmanager
    def whole(self) -> Iterator[None]:
        with self._mutex(), self._bits(self._all_bits() if self._mark() and self._depth == 1 else {}):
            yield

    def rows(self, index: Any) -> contextlib.AbstractContextManager[None]:
        wanted = self._bits_of(index)
        if self._mutex_holder == threading.get_ident():
            return contextlib.nullcontext()
        if self._mark() != _MARKED:
            with self._mutex():
                for mark in () if self._mark() == _MARKED else (_BEING_MARKED, _MARKED):
                    self._words.accumulate(self._ends - 1, mark, MPI.REPLACE)
        return self._bits(wanted)

    def check_free(self) -> None:
        if self._depth or any(self._held.values()):
            raise Error(MPI.ERR_RMA_SYNC, "an epoch is open: the array's lock is held")
        self._locks.release_mutex()  # after an interrupt
        self._locks.wait_for_releases()

    @contextlib.contextmanager
    def _mutex(self) -> Iterator[None]:
        with self._thread_lock:
            self._depth += 1
            try:
                if self._depth == 1:
                    self._take_mutex()
                yield
            finally:
                self._depth -= 1
                if not self._depth:
                    self._release_mutex()

    def _mark(self) -> int:
        return memoryview(self._domain.memory.view)[-_WORD.itemsize]

    def _take_mutex(self) -> None:
        self._domain.team.poll()
        self._locks.acquire_mutex()
        self._mutex_holder = threading.get_ident()

    def _release_mutex(self) -> None:
        self._mutex_holder = 0
        self._locks.release_mutex()

    @functools.cached_property
    def _ends(self) -> NDArray[np.int64]:
        """For each rank, the number of the word after its memory."""
        return np.cumsum(self._domain.peers.column("size"), dtype=np.int64) // _WORD.itemsize

    @functools.cached_property
    def _words(self) -> Alias:
        return Alias(Distribution([[0, *self._ends]], (0,), _WORD), self._owners)

    @functools.cached_property
    def _tables(self) -> tuple[NDArray[np.int64], ...]:
        """For each part of the rows: the first word of its table, and `_table_form`."""
        parts = np.arange(self._distribution.grid[0])
        words, shifts = np.transpose([_table_form(self._distribution, part) for part in parts.tolist()])
        return self._ends[self._distribution.rank_at([parts])] - 1 - words, words, shifts

    def _all_bits(self) -> _Bits:
        tables = (range(first, first + words) for first, words, _ in zip(*self._tables, strict=True))
        return dict.fromkeys(itertools.chain(*tables), (1 << 64) - 1)

    def _bits_of(self, index: Any) -> _Bits:
        shape, starts, (firsts, _, shifts) = self._distribution.shape, self._distribution.starts[0], self._tables
        is_one = (type(index) is int or isinstance(index, np.signedinteger)) and -shape[0] <= index < shape[0]
        rows: Any = int(index) % shape[0] if is_one else np.unique(Index(shape, index).coordinates()[0])
        parts = starts.searchsorted(rows, "right") - 1
        numbers = 64 * firsts[parts] + ((rows - starts[parts]) >> shifts[parts])
        bits: _Bits = {}
        for number in [int(numbers)] if is_one else numbers.tolist():
            bits[number // 64] = bits.get(number // 64, 0) | 1 << number % 64
        return bits

    @contextlib.contextmanager
    def _bits(self, wanted: _Bits) -> Iterator[None]:
        taken: _Bits = {}
        try:
            while wanted and (busy := self._try(wanted, taken)):
                self._wait_for(*busy)
            yield
        finally:
            if taken:
                self._release(taken)

    def _try(self, wanted: _Bits, taken: _Bits) -> tuple[int, int] | None:
        """Add to `taken` those that this thread lacks, up to the first that is another's. Return that word and bit."""
        with Deferral():  # a bit that was taken, but not noted, would stay so for good
            held = self._held.setdefault(threading.get_ident(), {})
            lacking = {word: rest for word, mask in wanted.items() if (rest := mask & ~held.get(word, 0))}
            olds = self._words.fetch_op(*_arrays_of(lacking), np.bitwise_or).tolist() if lacking else []
            busy, surplus = None, {}
            for (word, mask), old in zip(lacking.items(), olds, strict=True):
                kept = 0 if busy else mask
                if not busy and (others := mask & old):
                    busy = word, others & -others
                    kept &= busy[1] - 1
                if kept:
                    held[word], taken[word] = held.get(word, 0) | kept, taken.get(word, 0) | kept
                if extra := mask & ~old & ~kept:
                    surplus[word] = extra
            if surplus:
                self._words.accumulate(*_arrays_of(surplus), np.bitwise_xor)
            return busy

    def _wait_for(self, word: int, bit: int) -> None:
        until(lambda: not int(self._words.fetch_op(word, 0, np.bitwise_or)) & bit, self._domain.team)

    def _release(self, taken: _Bits) -> None:
        with Deferral():
            held = self._held[threading.get_ident()]
            for word, mask in taken.items():
                if rest := held.pop(word) & ~mask:
                    held[word] = rest
            if not held:
                del self._held[threading.get_ident()]
            self._words.accumulate(*_arrays_of(taken), np.bitwise_xor)


def _arrays_of(bits: _Bits) -> tuple[NDArray[np.int64], NDArray[np.uint64]]:
    return np.fromiter(bits, np.int64), np.fromiter(bits.values(), _WORD)
