"""Which rank holds which block of an array, or which ids of a store. This module needs no MPI.

Each axis is cut into parts, and the ranks fill the grid of those in C order. An owner's memory opens with its block and
the halo of ghost cells around that, as one array in C order.
"""

cimport cython

import math

import numpy as np

from osc_rdma._datatypes.dtypes import canonical

cdef enum:
    BUCKETS = 1024


@cython.final
cdef class Distribution:
    """For each axis, `starts` has where its parts begin and then its length, and `ghosts` the width of its halo."""

    def __init__(self, starts, tuple ghosts not None, dtype):
        cdef int axis
        self.starts = tuple([np.array(each, np.int64) for each in starts])
        self.ghosts, self.dtype, self.first_parts = ghosts, canonical(dtype), []
        self.shape = tuple([int(each[len(each) - 1]) for each in self.starts])
        self.grid = tuple([len(each) - 1 for each in self.starts])
        self.ndim, self.itemsize, self.ranks = len(self.starts), dtype.itemsize, math.prod(self.grid)
        for axis in range(self.ndim):
            rank_step, is_whole = math.prod(self.grid[axis + 1:]), self.grid[axis] == 1 and not ghosts[axis]
            self.axes[axis] = Axis(parts_along(self, axis), ghosts[axis], rank_step, is_whole)

    def __reduce__(self):
        return Distribution, (self.starts, self.ghosts, self.dtype)

    def parts_of(self, int rank):
        """The rank's place in the grid."""
        return tuple([rank // self.axes[axis].rank_step % <int>self.grid[axis] for axis in range(self.ndim)])

    def rank_at(self, parts):
        """The reverse of `parts_of`. The parts may be arrays, and the last axes may be left out."""
        return sum([part * self.axes[axis].rank_step for axis, part in enumerate(parts)])

    def block_of(self, int rank):
        pairs = zip(self.starts, self.parts_of(rank))
        return tuple([slice(*each[part:part + 2].tolist()) for each, part in pairs])

    def padded_shape(self, int rank):
        return tuple([part.stop - part.start + 2 * width for part, width in zip(self.block_of(rank), self.ghosts)])

    def padded_bytes(self, int rank):
        return math.prod(self.padded_shape(rank)) * self.itemsize


cdef Parts parts_along(Distribution self, int axis) except *:
    cdef i64 count = self.shape[axis]
    cdef int shift = 0
    starts = self.starts[axis]
    while count >> shift > BUCKETS + 4 * len(starts):
        shift += 1
    firsts = (np.searchsorted(starts, np.arange(0, count, <i64>1 << shift), "right") - 1).astype(np.int32)
    self.first_parts.append(firsts)
    return Parts(count, <const i64 *><size_t>starts.ctypes.data, <const int32_t *><size_t>firsts.ctypes.data, shift)
