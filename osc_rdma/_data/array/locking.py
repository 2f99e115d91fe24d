"""`GlobalArray.lock`: the array's fair mutex, and a bit for each row.

The bits lie in a table at the end of the memory of the rank that has the row's first element. A caller waits for a bit
only while all that it has taken in this call are lower, so calls can't deadlock on each other.

Once any rank has locked a row, the holder of the mutex takes all bits too. A mark in the last word of each rank's
memory tells it so. Ranks write those only under the mutex.
"""

from __future__ import annotations

import contextlib
import functools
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

_Bits = tuple[NDArray[np.int64], NDArray[np.uint64]]  # rising words, numbered over all ranks' memories; their masks

_WORD = np.dtype(np.uint64)
_ALL = ~np.uint64(0)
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
        self._held: dict[int, dict[int, list[_Bits]]] = {}  # by thread, and by call
        self.wait_for_releases = self._locks.wait_for_releases

    def whole(self) -> contextlib.AbstractContextManager[None]:
        return self._mutex(with_rows=True)

    def rows(self, index: Any) -> contextlib.AbstractContextManager[None]:
        wanted = self._bits_of(index)
        if self._mutex_holder == threading.get_ident():
            return contextlib.nullcontext()
        if self._mark() != _MARKED:
            with self._mutex(with_rows=False):
                for mark in () if self._mark() == _MARKED else (_BEING_MARKED, _MARKED):
                    self._words.accumulate(self._ends - 1, mark, MPI.REPLACE)
        return self._bits(wanted)

    def check_free(self) -> None:
        if self._depth or self._held:
            raise Error(MPI.ERR_RMA_SYNC, "an epoch is open: the array's lock is held")
        self._locks.release_mutex()  # after an interrupt
        self._locks.wait_for_releases()

    @contextlib.contextmanager
    def _mutex(self, with_rows: bool) -> Iterator[None]:
        with self._thread_lock:
            self._depth += 1
            try:
                if self._depth == 1:
                    self._take_mutex()
                if with_rows and self._depth == 1 and self._mark():
                    with self._bits(self._bits_between(0, self._distribution.shape[0])):
                        yield
                else:
                    yield
            finally:
                self._depth -= 1
                if not self._depth:
                    self._release_mutex()

    def _mark(self) -> int:
        if self._domain.peers.any_device:
            return int(self._words[self._ends[self._domain.rank] - 1])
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
        """For each part of the rows: the number of its table's first bit, and the shift from a row to its bit."""
        parts = np.arange(self._distribution.grid[0])
        words, shifts = np.transpose([_table_form(self._distribution, part) for part in parts.tolist()])
        return 64 * (self._ends[self._distribution.rank_at([parts])] - 1 - words), shifts

    def _bits_of(self, index: Any) -> _Bits:
        shape, starts, (firsts, shifts) = self._distribution.shape, self._distribution.starts[0], self._tables
        if (type(index) is int or isinstance(index, np.signedinteger)) and -shape[0] <= index < shape[0]:
            part = starts.searchsorted(row := int(index) % shape[0], "right") - 1
            word, place = divmod(int(firsts[part] + (row - starts[part] >> shifts[part])), 64)
            return np.array([word]), np.array([1 << place], _WORD)
        checked, first = Index(shape, index), index[0] if isinstance(index, tuple) and index else index
        if isinstance(first, slice) and (stretch := range(shape[0])[first]).step == 1:
            return self._bits_between(stretch.start, stretch.stop)
        rows = np.sort(checked.coordinates()[0], None)
        parts = starts.searchsorted(rows, "right") - 1
        words, places = np.divmod(firsts[parts] + (rows - starts[parts] >> shifts[parts]), 64)
        edges = np.flatnonzero(np.diff(words, prepend=-1))
        return words[edges], np.bitwise_or.reduceat(np.uint64(1) << places.astype(_WORD), edges)

    def _bits_between(self, start: int, stop: int) -> _Bits:
        """Of those rows, without a number for each."""
        starts, (firsts, shifts) = self._distribution.starts[0], self._tables
        lows, highs = np.maximum(starts[:-1], start) - starts[:-1], np.minimum(starts[1:], stop) - starts[:-1]
        lows, lasts = ((firsts + (each >> shifts))[lows < highs] for each in (lows, highs - 1))
        ends = np.cumsum(counts := lasts // 64 - lows // 64 + 1)
        words = np.arange(counts.sum()) + np.repeat(lasts // 64 + 1 - ends, counts)
        masks = np.full(len(words), _ALL)
        masks[ends - counts] &= _ALL << (lows % 64).astype(_WORD)
        masks[ends - 1] &= _ALL >> (63 - lasts % 64).astype(_WORD)
        return words, masks

    @contextlib.contextmanager
    def _bits(self, wanted: _Bits) -> Iterator[None]:
        taken: list[_Bits] = []
        try:
            while busy := self._try(wanted, taken):
                bit, wanted = busy
                self._wait_for(int(wanted[0][0]), bit)
            yield
        finally:
            self._release(taken)

    def _try(self, wanted: _Bits, taken: list[_Bits]) -> tuple[int, _Bits] | None:
        """Add to `taken` those that this thread lacks, up to the first that is another's. Return that, and the rest."""
        (words, masks), thread = wanted, threading.get_ident()
        with Deferral():  # a bit that was taken, but not noted, would stay so for good
            olds = self._words.fetch_op(words, masks, np.bitwise_or)
            (calls := self._held.setdefault(thread, {}))[id(taken)] = taken
            if np.count_nonzero(others := olds & masks):
                for bits in (bits for call in calls.values() if call is not taken for bits in call):
                    masks = _without((words, masks), bits)
                others &= masks
            if not np.count_nonzero(others):
                taken.append((words, masks))
                return None
            at = int(np.flatnonzero(others)[0])
            bit, kept, rest = int(others[at]) & -int(others[at]), masks[: at + 1].copy(), masks[at:].copy()
            kept[-1] &= np.uint64(bit - 1)
            rest[0] ^= kept[-1]
            taken.append((words[: at + 1].copy(), kept))
            self._words.accumulate(words[at:], rest & ~olds[at:], np.bitwise_xor)
            return bit, (words[at:], rest)

    def _wait_for(self, word: int, bit: int) -> None:
        until(lambda: not int(self._words.fetch_op(word, 0, np.bitwise_or)) & bit, self._domain.team)

    def _release(self, taken: list[_Bits]) -> None:
        with Deferral():
            held = self._held.get(thread := threading.get_ident(), {})
            held.pop(id(taken), None)
            if not held:
                self._held.pop(thread, None)
            for bits in taken:
                self._words.accumulate(*bits, np.bitwise_xor)


def _without(bits: _Bits, others: _Bits) -> NDArray[np.uint64]:
    """The masks of `bits`, less the `others`."""
    masks = bits[1].copy()
    _, own, theirs = np.intersect1d(bits[0], others[0], assume_unique=True, return_indices=True)
    masks[own] &= ~others[1][theirs]
    return masks
