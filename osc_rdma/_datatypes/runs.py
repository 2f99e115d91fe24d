"""Runs as arrays, for endpoints in Python. A row is offset, length, count and stride, in the order of packing."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Runs = NDArray[np.int64]
OFFSET, LENGTH, COUNT, STRIDE = range(4)


def _merged(runs: Runs) -> Runs:
    """Single blocks in the same order, with touching ones joined, and evenly spaced ones made one run."""
    offset, length, _, _ = runs.T
    joins = offset[:-1] + length[:-1] == offset[1:]
    firsts = np.flatnonzero(np.append(True, ~joins))
    runs = runs[firsts]
    runs[:, LENGTH] = np.add.reduceat(length, firsts)
    steps = np.diff(runs[:, OFFSET])
    if len(runs) > 1 and (steps == steps[0]).all() and (runs[:, LENGTH] == runs[0, LENGTH]).all():
        return np.array([[*runs[0, :COUNT], len(runs), steps[0]]], np.int64)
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
        yield Piece(_merged(part - (low, 0, 0, 0)), low, len(part), slice(done, done + size))
        done += size
