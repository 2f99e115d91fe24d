"""A datatype from every constructor, each beside the array indices that the standard says it selects.

Every layout selects `SELECTED` C ints from an array of `SPAN`, so any two can be paired in a transfer.
"""

from dataclasses import dataclass

import numpy as np
from mpi4py import MPI

SELECTED, SPAN = 12, 64
INT, UNIT = MPI.INT, MPI.INT.size


@dataclass(frozen=True)
class Layout:
    name: str
    datatype: MPI.Datatype
    indices: np.ndarray
    count: int = 1
    first: int = 0  # the element that the datatype's displacements are relative to

    def over(self, array):
        """A buffer specification. Elements may lie before the address that it gives."""
        return [array[self.first :], self.count, self.datatype]

    def at(self, displacement):
        """A target specification, for an array at this byte displacement."""
        return (displacement + UNIT * self.first, self.count, self.datatype)


def _runs(starts, lengths):
    lengths = np.broadcast_to(lengths, len(starts))
    return np.concatenate([start + np.arange(length) for start, length in zip(starts, lengths, strict=True)])


def _in_bytes(starts):
    return [UNIT * start for start in starts]


def make_layouts():
    """New committed datatypes, for the caller to free. Their parts are freed already, as MPI allows."""
    grid, cube = np.arange(48).reshape(6, 8), np.arange(60).reshape(3, 4, 5)
    starts, lengths = [30, 2, 50, 9], [5, 3, 0, 4]
    pair, backward = INT.Create_vector(2, 1, 2), INT.Create_vector(3, 1, -2)
    column, shifted = INT.Create_vector(4, 1, 8), INT.Create_indexed([2], [3])
    block, cyclic, default = MPI.DISTRIBUTE_BLOCK, MPI.DISTRIBUTE_CYCLIC, MPI.DISTRIBUTE_DFLT_DARG
    layouts = [
        Layout("dup", INT.Dup(), np.arange(12), count=12),
        Layout("contiguous", INT.Create_contiguous(4), np.arange(5, 17), count=3, first=5),
        Layout("vector", INT.Create_vector(4, 3, 7), _runs([0, 7, 14, 21], 3)),
        Layout("repeated vector", INT.Create_vector(2, 2, 5), _runs([0, 5, 7, 12, 14, 19], 2), count=3),
        Layout("backward vector", INT.Create_vector(6, 2, -5), _runs(range(40, 10, -5), 2), first=40),
        Layout("hvector", INT.Create_hvector(12, 1, 5 * UNIT), np.arange(0, 60, 5)),
        Layout("reversal", INT.Create_hvector(12, 1, -UNIT), np.arange(11, -1, -1), first=11),
        Layout("indexed", INT.Create_indexed(lengths, starts), _runs(starts, lengths)),
        Layout("hindexed", INT.Create_hindexed([7, 5], _in_bytes([4, -20])), _runs([24, 0], [7, 5]), first=20),
        Layout("indexed block", INT.Create_indexed_block(3, starts), _runs(starts, 3)),
        Layout("hindexed block", INT.Create_hindexed_block(3, _in_bytes(starts)), _runs(starts, 3)),
        Layout(
            "struct",
            MPI.Datatype.Create_struct([5, 2, 1], _in_bytes([40, 0, 20]), [INT, pair, backward]),
            np.array([40, 41, 42, 43, 44, 0, 2, 3, 5, 20, 18, 16]),
        ),
        Layout("C subarray", INT.Create_subarray([3, 4, 5], [2, 2, 3], [1, 1, 2]), cube[1:, 1:3, 2:].ravel()),
        Layout(
            "Fortran subarray", INT.Create_subarray([8, 6], [4, 3], [2, 1], MPI.ORDER_FORTRAN), grid[1:4, 2:6].ravel()
        ),
        Layout(
            "block darray",
            INT.Create_darray(4, 3, [6, 8], [block, block], [default, default], [2, 2]),
            grid[3:, 4:].ravel(),
        ),
        Layout(
            "cyclic darray",
            INT.Create_darray(4, 1, [6, 8], [cyclic, cyclic], [default, 2], [2, 2]),
            grid[::2, [2, 3, 6, 7]].ravel(),
        ),
        Layout(
            "Fortran darray",
            INT.Create_darray(2, 1, [9, 3], [cyclic, MPI.DISTRIBUTE_NONE], [2, default], [2, 1], MPI.ORDER_FORTRAN),
            np.arange(27).reshape(3, 9)[:, [2, 3, 6, 7]].ravel(),
        ),
        Layout("padded", INT.Create_resized(0, 3 * UNIT), np.arange(0, 36, 3), count=12),
        Layout("transposed", column.Create_resized(0, UNIT), grid[:4, :3].T.ravel(), count=3),
        Layout("moved bounds", shifted.Create_resized(-UNIT, 8 * UNIT), _runs(range(3, 48, 8), 2), count=6),
        Layout("nested", pair.Create_vector(3, 2, 4), (_runs([0, 12, 24], 1)[:, None] + [0, 2, 3, 5]).ravel()),
    ]
    for layout in layouts:
        layout.datatype.Commit()
    for part in (pair, backward, column, shifted):
        part.Free()
    return layouts
