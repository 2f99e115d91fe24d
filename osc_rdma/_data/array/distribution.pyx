"""Which rank holds which block of an array. This module needs no MPI.

Each axis is cut into parts, and the ranks fill the grid of those in C order. An owner's memory opens with its block and
the halo of ghost cells around that, as one array in C order.
"""

cimport cython

from osc_rdma._data.ownership cimport Borders

import math

import numpy as np

from osc_rdma._datatypes.dtypes import canonical


@cython.final
cdef class Distribution:
    """`borders` and `ghosts` have an entry for each axis."""

    def __init__(self, tuple borders not None, tuple ghosts not None, dtype):
        cdef int axis
        self.borders, self.ghosts, self.dtype = borders, ghosts, canonical(dtype)
        self.shape = tuple([int(each.starts[len(each.starts) - 1]) for each in borders])
        self.grid = tuple([len(each.starts) - 1 for each in borders])
        self.ndim, self.itemsize, self.tally = len(borders), dtype.itemsize, Tally(math.prod(self.grid))
        for axis in range(self.ndim):
            rank_step, is_whole = math.prod(self.grid[axis + 1:]), self.grid[axis] == 1 and not ghosts[axis]
            self.axes[axis] = Axis((<Borders?>borders[axis]).parts, ghosts[axis], rank_step, is_whole)

    def __reduce__(self):
        return Distribution, (self.borders, self.ghosts, self.dtype)

    def parts_of(self, int rank):
        """The rank's place in the grid."""
        return tuple([rank // self.axes[axis].rank_step % <int>self.grid[axis] for axis in range(self.ndim)])

    def rank_at(self, parts):
        """The reverse of `parts_of`. The parts may be arrays, and the last axes may be left out."""
        return sum([part * self.axes[axis].rank_step for axis, part in enumerate(parts)])

    def block_of(self, int rank):
        pairs = zip(self.borders, self.parts_of(rank))
        return tuple([slice(*each.starts[part:part + 2].tolist()) for each, part in pairs])

    def padded_shape(self, int rank):
        return tuple([part.stop - part.start + 2 * width for part, width in zip(self.block_of(rank), self.ghosts)])

    def padded_bytes(self, int rank):
        return math.prod(self.padded_shape(rank)) * self.itemsize

    def owners_of(self, coordinates):
        """The ranks of the elements whose first indices are these arrays."""
        pairs = zip(self.borders, coordinates)
        return self.rank_at([np.searchsorted(each.starts, index, "right") - 1 for each, index in pairs])
