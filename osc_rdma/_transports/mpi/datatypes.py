"""Say runs and accumulates in the terms of the MPI beneath."""

from __future__ import annotations

import functools
import threading
from collections import defaultdict
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from osc_rdma._datatypes import elements
from osc_rdma._datatypes.runs import COUNT, LENGTH, OFFSET, STRIDE, Runs, blocks
from osc_rdma._transports.interface import Accumulate

_CACHED = 64
# An MPI may name these and yet not compute with them: MPICH 5.0 adds halves as if they were integers.
_SHORT_FLOATS = elements.BFLOAT16, elements.sized_type("f", 2), elements.sized_type("c", 4)
_Types = dict[tuple[int, bytes], tuple[MPI.Datatype, MPI.Datatype]]


class TypeCache:
    def __init__(self) -> None:
        # By thread, so that none frees a datatype that another is about to use.
        self._caches: defaultdict[int, _Types] = defaultdict(dict)

    def describe(self, runs: Runs, basic: MPI.Datatype | None = None) -> tuple[MPI.Datatype, MPI.Datatype]:
        """The basic type, by default the widest integer that fits, and a datatype for `runs` that is made of it."""
        types = self._caches[threading.get_ident()]
        key = (basic.handle if basic else 0, runs.tobytes())
        if (found := types.get(key)) is None:
            if len(types) == _CACHED:
                types.pop(next(iter(types)))[1].Free()
            basic = basic or _widest(runs)
            found = types[key] = basic, _datatype(runs, basic).Commit()
        return found

    def clear(self) -> None:
        for types in self._caches.values():
            while types:
                types.popitem()[1][1].Free()


def _widest(runs: Runs) -> MPI.Datatype:
    """An MPI copies strided data one basic element at a time."""
    bits = int(np.bitwise_or.reduce(runs[:, (OFFSET, LENGTH, STRIDE)], axis=None))
    return MPI.UINT64_T if bits % 8 == 0 else MPI.UINT32_T if bits % 4 == 0 else MPI.UNSIGNED_CHAR


def _datatype(runs: Runs, basic: MPI.Datatype) -> MPI.Datatype:
    # Open MPI gets the extent of a vector with a negative stride wrong, so those are listed block by block.
    if len(runs) == 1 and runs[0, OFFSET] == 0 and runs[0, STRIDE] > 0:
        return basic.Create_hvector(runs[0, COUNT], runs[0, LENGTH] // basic.size, runs[0, STRIDE])
    if runs[0, COUNT] > 1 and runs[0, STRIDE] > 0 and (runs[:, LENGTH:] == runs[0, LENGTH:]).all():
        row = basic.Create_hvector(runs[0, COUNT], runs[0, LENGTH] // basic.size, runs[0, STRIDE])
        try:
            return row.Create_hindexed_block(1, runs[:, OFFSET].tolist())
        finally:
            row.Free()
    offsets, lengths = blocks(runs)
    if (lengths == lengths[0]).all():
        return basic.Create_hindexed_block(lengths[0] // basic.size, offsets.tolist())
    return basic.Create_hindexed((lengths // basic.size).tolist(), offsets.tolist())


@functools.cache
def can_accumulate(element: elements.Element) -> bool:
    """Whether the MPI beneath can be handed such elements. Open MPI 5.0 hangs on long rows of pairs with padding."""
    if element[0] in _SHORT_FLOATS or not elements.has_datatype(element[0]):
        return False
    basic = elements.datatype_of(element)
    return bool(basic) and basic.size == basic.extent


def accumulate(
    action: Accumulate, window: MPI.Win, rank: int, at: int, runs: Runs | None, types: TypeCache, tracked: bool
) -> MPI.Request | None:
    """If it is `tracked`, and is one native call that has a request form, return the request."""
    basic = elements.datatype_of(action.element)

    def hand_down(target: tuple[int, int, MPI.Datatype], source: Any, compare: Any, result: Any) -> MPI.Request | None:
        if compare is not None:
            window.Compare_and_swap([source, basic], [compare, basic], [result, basic], rank, target[0])
            return None
        op = elements.OPERATORS[action.operator]
        if result is None:
            return (window.Raccumulate if tracked else window.Accumulate)([source, basic], rank, target, op)
        fetch = window.Rget_accumulate if tracked else window.Get_accumulate
        return fetch([source, basic], [result, basic], rank, target, op)

    buffers = action.source, action.compare, action.result
    count = max(len(action.source or b""), len(action.result or b"")) // basic.size
    if runs is None or not action.may_repeat:
        return hand_down((at, count, basic) if runs is None else (at, 1, types.describe(runs, basic)[1]), *buffers)
    offsets, lengths = blocks(runs)
    starts = np.repeat(offsets - (np.cumsum(lengths) - lengths), lengths // basic.size) + basic.size * np.arange(count)
    tracked, dtype = False, np.dtype((np.void, basic.size))
    source, compare, result = (None if data is None else np.frombuffer(data, dtype) for data in buffers)
    for chosen in _rounds(starts, compare is not None):
        first, datatype = int(starts[chosen].min()), basic
        if len(chosen) > 1:
            single = np.tile(np.array([0, basic.size, 1, 0]), (len(chosen), 1))
            single[:, OFFSET] = starts[chosen] - first
            datatype = types.describe(single, basic)[1]
        operands = [None if data is None else data[chosen] for data in (source, compare, result)]
        hand_down((at + first, 1, datatype), *operands)
        window.Flush_local(rank)
        if result is not None:
            result[chosen] = operands[2]
    return None


def _rounds(starts: NDArray[np.int64], singly: bool) -> list[NDArray[np.intp]]:
    """Groups of elements, in order, none of which names a place twice: MPI forbids that in one datatype."""
    everything = np.arange(len(starts))
    if singly:
        return list(everything[:, None])
    order = np.argsort(starts, kind="stable")
    turn = everything - np.searchsorted(starts[order], starts[order])
    return np.split(order[np.argsort(turn, kind="stable")], np.cumsum(np.bincount(turn))[:-1])
