"""`GlobalArray.reduce`. Each rank reduces its block, and the partial results are combined by NumPy too.

Ranks whose blocks differ only along the reduced axes form a *group*, with one block of the result. Each member combines
one piece of that, in the order of rank, and then all gather the pieces. So a rank moves and holds only a few times the
result's size, and all get the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from osc_rdma._core.collective import require_equal
from osc_rdma._data.array import operators
from osc_rdma._data.array.distribution import Distribution
from osc_rdma._data.array.functions import reduced_axes
from osc_rdma._data.array.reading import unwrapped
from osc_rdma._data.libraries import on_host
from osc_rdma._team.agreement import agree, gather_values
from osc_rdma._team.collectives import finish


def reduce(distribution: Distribution, own: Any, op: Any, axis: Any, comm: MPI.Intracomm) -> Any:
    """Collective."""
    shape, grid = distribution.shape, distribution.grid

    def reduce_own() -> tuple[np.ufunc, tuple[int, ...], NDArray[Any]]:
        local = on_host(own)
        ufunc, axes = operators.ufunc_of(op), reduced_axes(axis, len(shape))
        sample = ufunc.reduce(np.zeros((1, 1), local.dtype), (0, 1), keepdims=True)  # refuses one whose order matters
        if local.size or not math.prod(shape):
            return ufunc, axes, ufunc.reduce(local if local.size else np.empty(shape, local.dtype), axes, keepdims=True)
        return ufunc, axes, sample[:0]

    ufunc, axes, partial = agree(comm, reduce_own)
    require_equal("the operator and the axes", gather_values(comm, (ufunc.__name__, axes)))
    if not math.prod(shape):
        return unwrapped(partial.squeeze(axes))
    # For each rank: its place in the grid, its group, and the size of its piece.
    parts = np.unravel_index(np.arange(comm.size), grid)
    lengths = [np.diff(starts)[part] for starts, part in zip(distribution.starts, parts, strict=True)]
    groups = np.ravel_multi_index([part * (number not in axes) for number, part in enumerate(parts)], grid)
    groups[np.min(lengths, axis=0) == 0] = -1
    pieces, blocks = np.zeros(comm.size, np.int64), {}
    for group in np.unique(groups[groups >= 0]).tolist():
        members = np.flatnonzero(groups == group)
        block = tuple(slice(0, 1) if n in axes else each for n, each in enumerate(distribution.block_of(group)))
        size = math.prod(each.stop - each.start for each in block)
        pieces[members], blocks[group] = np.diff(size * np.arange(len(members) + 1) // len(members)), block
    in_group = groups == groups[comm.rank]

    def allocate() -> Sequence[NDArray[Any]]:
        result_shape = [1 if number in axes else length for number, length in enumerate(shape)]
        shapes = (np.count_nonzero(in_group), pieces[comm.rank]), pieces.sum(), result_shape
        return [np.ascontiguousarray(partial), *(np.empty(each, partial.dtype) for each in shapes)]

    partial, received, gathered, result = agree(comm, allocate)
    finish(comm.Ialltoallv(_message(partial, pieces * in_group), _message(received, pieces[comm.rank] * in_group)))
    piece = agree(comm, lambda: ufunc.reduce(received, 0, partial.dtype.type))
    starts, by_group = np.empty_like(pieces), np.argsort(groups, kind="stable")
    starts[by_group] = np.cumsum(pieces[by_group]) - pieces[by_group]
    finish(comm.Iallgatherv(piece.view(np.uint8), _message(gathered, pieces, starts)))
    for block in blocks.values():
        values, gathered = np.split(gathered, [result[block].size])
        result[block] = values.reshape(result[block].shape)
    return unwrapped(result.squeeze(axes))


def _message(array: NDArray[Any], counts: NDArray[np.int64], starts: NDArray[np.int64] | None = None) -> list[Any]:
    starts = np.cumsum(counts) - counts if starts is None else starts
    return [array.reshape(-1).view(np.uint8), counts * array.itemsize, starts * array.itemsize, MPI.UNSIGNED_CHAR]
