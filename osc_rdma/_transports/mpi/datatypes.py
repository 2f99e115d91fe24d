"""Say runs and accumulates in the terms of the MPI beneath."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from osc_rdma._datatypes import elements
from osc_rdma._datatypes.runs import COUNT, LENGTH, OFFSET, STRIDE, Runs, blocks

_CACHED = 64


class TypeCache:
    def __init__(self) -> None:
        self._local = threading.local()  # so that no thread frees a datatype that another is about to use
        self._caches: list[dict[tuple[int, bytes], MPI.Datatype]] = []

    def target(self, at: int, runs: Runs, basic: MPI.Datatype = MPI.UNSIGNED_CHAR) -> tuple[int, int, MPI.Datatype]:
        """A target specification for `runs` at displacement `at`. Their lengths are multiples of `basic`'s size."""
        if not hasattr(self._local, "types"):
            self._local.types = {}
            self._caches.append(self._local.types)
        types, key = self._local.types, (basic.handle, runs.tobytes())
        if key not in types:
            if len(types) == _CACHED:
                types.pop(next(iter(types))).Free()
            types[key] = _datatype(runs, basic).Commit()
        return at, 1, types[key]

    def clear(self) -> None:
        for types in self._caches:
            while types:
                types.popitem()[1].Free()


def _datatype(runs: Runs, basic: MPI.Datatype) -> MPI.Datatype:
    # Open MPI gets the extent of a vector with a negative stride wrong, so those are listed block by block.
    if len(runs) == 1 and runs[0, OFFSET] == 0 and runs[0, STRIDE] > 0:
        return basic.Create_hvector(runs[0, COUNT], runs[0, LENGTH] // basic.size, runs[0, STRIDE])
    offsets, lengths = blocks(runs)
    return basic.Create_hindexed((lengths // basic.size).tolist(), offsets.tolist())


class Accumulate(NamedTuple):
    """An accumulate with packed operands."""

    operator: int  # an index into OPERATORS; past their end, compare-and-swap
    element: elements.Element
    source: memoryview | None
    compare: memoryview | None
    result: memoryview | None
    may_repeat: bool  # blocks of the target may coincide

    def run(
        self, window: MPI.Win, rank: int, at: int, runs: Runs | None, types: TypeCache, finish: Callable[[], None]
    ) -> None:
        basic = elements.datatype_of(self.element)
        if runs is None and basic.size == basic.extent:
            self._hand_down(window, rank, (at, self._count(basic), basic), self.source, self.compare, self.result)
            return
        packed, spaced = _dtypes(self.element)
        source, compare, result = (
            None if data is None else np.frombuffer(data, packed) for data in (self.source, self.compare, self.result)
        )
        starts = _element_offsets(runs, self._count(basic), basic.size)
        for chosen in _rounds(starts, self.compare is not None, self.may_repeat):
            first = int(starts[chosen].min())
            if runs is not None and not self.may_repeat and basic.size == basic.extent:
                target = types.target(at, runs, basic)
            elif len(chosen) == 1:
                target = at + first, 1, basic
            else:
                single = np.broadcast_to(np.array([0, basic.size, 1, 0]), (len(chosen), 4)).copy()
                single[:, OFFSET] = starts[chosen] - first
                target = types.target(at + first, single, basic)
            operands = [None if data is None else data[chosen].astype(spaced) for data in (source, compare)]
            fetched = None if result is None else np.empty(len(chosen), spaced)
            self._hand_down(window, rank, target, operands[0], operands[1], fetched)
            finish()
            if result is not None:
                result[chosen] = fetched

    def _count(self, basic: MPI.Datatype) -> int:
        return max(len(self.source or b""), len(self.result or b"")) // basic.size

    def _hand_down(
        self, window: MPI.Win, rank: int, target: tuple[int, int, MPI.Datatype], source: Any, compare: Any, result: Any
    ) -> None:
        basic = elements.datatype_of(self.element)
        if compare is not None:
            window.Compare_and_swap([source, basic], [compare, basic], [result, basic], rank, target[0])
        elif result is None:
            window.Accumulate([source, basic], rank, target, elements.OPERATORS[self.operator])
        else:
            window.Get_accumulate([source, basic], [result, basic], rank, target, elements.OPERATORS[self.operator])


def _dtypes(element: elements.Element) -> tuple[np.dtype[Any], np.dtype[Any]]:
    """An element as we pack it, and as MPI lays it out."""
    sizes = [elements.datatype_of((member, 0)).size for member in element if member]
    names, formats = ["value", "index"][: len(sizes)], [f"V{size}" for size in sizes]
    offsets, extent = [0, -(-sizes[0] // sizes[-1]) * sizes[-1]][: len(sizes)], elements.datatype_of(element).extent
    packed = np.dtype({"names": names, "formats": formats})
    return packed, np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": extent})


def _element_offsets(runs: Runs | None, count: int, size: int) -> NDArray[np.int64]:
    positions = np.arange(count, dtype=np.int64) * size
    if runs is None:
        return positions
    offsets, lengths = blocks(runs)
    begins = np.cumsum(lengths) - lengths
    block = np.searchsorted(begins, positions, "right") - 1
    return np.asarray(offsets[block] + positions - begins[block])


def _rounds(starts: NDArray[np.int64], singly: bool, may_repeat: bool) -> list[NDArray[np.intp]]:
    """Groups of elements, in order, none of which names a place twice: MPI forbids that in one datatype."""
    everything = np.arange(len(starts))
    if singly or not may_repeat:
        return list(everything[:, None]) if singly else [everything]
    order = np.argsort(starts, kind="stable")
    turn = everything - np.searchsorted(starts[order], starts[order])
    return np.split(order[np.argsort(turn, kind="stable")], np.cumsum(np.bincount(turn))[:-1])
