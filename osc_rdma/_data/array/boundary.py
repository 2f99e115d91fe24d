"""An array with its outer ghost cells: one whose axes are longer by the halo's width at each end.

The padded blocks, set side by side, make an array of *tiles*, in which all ghost cells have indices.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from osc_rdma._data.array.distribution import Distribution
from osc_rdma._data.array.writing import Alias
from osc_rdma._data.ranks import RankOwners
from osc_rdma._data.sources import Box, lengths_of

_Stretches = tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]  # starts, stops, and shifts to the tiles


def inner_shape(shape: tuple[int, ...], ghosts: tuple[int, ...]) -> tuple[int, ...]:
    inner = tuple(length - 2 * width for length, width in zip(shape, ghosts, strict=True))
    if min(inner) < 0:
        raise ValueError(f"the shape {shape} is too small to include a boundary of the widths {ghosts}")
    return inner


class WithBoundary:
    """A cell is read from the block that is nearest to it, and written to every padded block that has it."""

    def __init__(self, distribution: Distribution, owners: RankOwners) -> None:
        self._read_from: list[_Stretches] = []
        self._written_to: list[_Stretches] = []
        tile_starts = []
        for starts, width in zip(distribution.starts, distribution.ghosts, strict=True):
            shifts = 2 * width * np.arange(len(starts))
            tile_starts.append(starts + shifts)
            self._written_to.append((starts[:-1], starts[1:] + 2 * width, shifts[:-1]))
            filled = np.flatnonzero(np.diff(starts)) if starts[-1] else np.zeros(1, np.int64)
            edges = np.array([0, *starts[filled[1:]] + width, starts[-1] + 2 * width])
            self._read_from.append((edges[:-1], edges[1:], shifts[filled]))
        self.shape, self.dtype = tuple(int(stops[-1]) for _, stops, _ in self._read_from), distribution.dtype
        self._tiles = Alias(Distribution(tile_starts, (0,) * len(self.shape), self.dtype), owners)

    def __getitem__(self, slab: Box) -> NDArray[Any]:
        values = np.empty(lengths_of(slab), self.dtype)
        for within, tile in _pieces(slab, self._read_from):
            self._tiles.take(tile, out=values[within])
        return values

    def __setitem__(self, slab: Box, values: NDArray[Any]) -> None:
        for within, tile in _pieces(slab, self._written_to):
            self._tiles[tile] = values[within]


def _pieces(slab: Box, stretches: Sequence[_Stretches]) -> Iterator[tuple[Box, Box]]:
    """Where the stretches meet the slab: within that, and among the tiles."""
    by_axis = []
    for wanted, (starts, stops, shifts) in zip(slab, stretches, strict=True):
        lows, highs = np.maximum(starts, wanted.start), np.minimum(stops, wanted.stop)
        rows = np.stack([lows - wanted.start, highs - wanted.start, lows + shifts, highs + shifts], 1)[lows < highs]
        by_axis.append([(slice(*row[:2]), slice(*row[2:])) for row in rows.tolist()])
    for piece in itertools.product(*by_axis):
        within, tile = zip(*piece, strict=True)
        yield within, tile
