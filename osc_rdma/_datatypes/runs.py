"""Arrays of runs, and how they combine. A row is offset, length, count and stride; rows are in the order of packing."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Runs = NDArray[np.int64]
OFFSET, LENGTH, COUNT, STRIDE = range(4)
NO_RUNS: Runs = np.empty((0, 4), np.int64)


def block(length: int, offset: int = 0) -> Runs:
    return np.array([[offset, length, 1, 0]], np.int64) if length else NO_RUNS


def placed(runs: Runs, offsets: ArrayLike) -> Runs:
    """A copy of `runs` at each of `offsets`."""
    shifts = np.asarray(offsets, np.int64).reshape(-1, 1)
    copies = runs[None].repeat(len(shifts), axis=0)
    copies[:, :, OFFSET] += shifts
    return copies.reshape(-1, 4)


def repeated(runs: Runs, count: int, stride: int) -> Runs:
    if count == 1:
        return runs
    if count and len(runs) == 1:
        offset, length, blocks, step = runs[0].tolist()
        if blocks == 1 and stride == length:
            return block(length * count, offset)
        if blocks == 1 or blocks * step == stride:
            return np.array([[offset, length, blocks * count, stride if blocks == 1 else step]], np.int64)
    return placed(runs, np.arange(count if len(runs) else 0, dtype=np.int64) * stride)


def indexed(runs: Runs, extent: int, counts: ArrayLike, offsets: ArrayLike) -> Runs:
    """`counts[i]` items in a row at `offsets[i]`, for each i."""
    starts, lengths = np.broadcast_arrays(np.asarray(offsets, np.int64), np.asarray(counts, np.int64))
    starts, lengths = starts[lengths > 0], lengths[lengths > 0]
    if len(runs) == 1 and runs[0, COUNT] == 1:
        rows = placed(runs, starts)
        if runs[0, LENGTH] == extent:
            rows[:, LENGTH] *= lengths
        else:
            rows[:, COUNT], rows[:, STRIDE] = lengths, extent
        return rows
    within = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    return placed(runs, np.repeat(starts, lengths) + within * extent)


def merged(runs: Runs) -> Runs:
    """The same bytes in the same order, with touching blocks joined, and evenly spaced ones made one run."""
    if len(runs) < 2 or runs[:, COUNT].min() > 1:
        return runs
    offset, length, count, _ = runs.T
    joins = (count[:-1] == 1) & (count[1:] == 1) & (offset[:-1] + length[:-1] == offset[1:])
    firsts = np.flatnonzero(np.append(True, ~joins))
    runs = runs[firsts]
    runs[:, LENGTH] = np.add.reduceat(length, firsts)
    steps = np.diff(runs[:, OFFSET])
    if len(runs) > 1 and (steps == steps[0]).all() and (runs[:, LENGTH:STRIDE] == (runs[0, LENGTH], 1)).all():
        return repeated(runs[:1], len(runs), int(steps[0]))
    return runs


def blocks(runs: Runs) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The offset and the length of every block."""
    offset, length, count, stride = runs.T
    within = np.arange(count.sum()) - np.repeat(np.cumsum(count) - count, count)
    return np.repeat(offset, count) + within * np.repeat(stride, count), np.repeat(length, count)


class Piece(NamedTuple):
    runs: Runs  # at offsets from `offset`, where its lowest byte lies
    offset: int
    blocks: int
    packed: slice  # its bytes among those of all pieces


def split(runs: Runs, most: int) -> Iterator[Piece]:
    """The same bytes in the same order, in pieces of `most` blocks at most."""
    offsets, lengths = blocks(runs)
    rows, done = np.stack([offsets, lengths, np.ones_like(offsets), np.zeros_like(offsets)], axis=1), 0
    for first in range(0, len(rows), most):
        part = rows[first : first + most]
        low, size = int(part[:, OFFSET].min()), int(part[:, LENGTH].sum())
        yield Piece(merged(placed(part, -low)), low, len(part), slice(done, done + size))
        done += size
