"""Random nests of constructors whose elements never overlap, with NumPy's account of where those lie."""

from typing import NamedTuple

import numpy as np
from mpi4py import MPI

# On both sides of each limit at which a layout or a fragment takes another form.
_COUNTS = (1, 1, 2, 2, 3, 5, 9, 17, 31, 32, 33, 70, 257, 1100, 2500)


class Nest(NamedTuple):
    datatype: MPI.Datatype
    places: np.ndarray  # of its elements in the order of packing, counted in extents of the basic type
    extent: int

    def row(self, count):
        return (self.extent * np.arange(count)[:, None] + self.places).ravel()


def random_nest(rng, basic, depth, most):
    """At most about `most` elements of type `basic`. The caller commits and frees it."""
    if depth == 0:
        return Nest(basic.Dup(), np.zeros(1, int), 1)
    item = random_nest(rng, basic, depth - 1, int(most ** rng.uniform(0.3, 1)))
    room = max(most // len(item.places), 1)
    count = int(rng.choice([each for each in _COUNTS if each <= room]))
    constructor = _CONSTRUCTORS[rng.integers(len(_CONSTRUCTORS))]
    made, places = constructor(rng, basic, item, count, min(room // count, int(rng.choice([1, 2, 3, 40]))))
    extent = int(places.max() + rng.choice([1, 1, 2]))
    datatype = made.Create_resized(0, extent * basic.extent)
    made.Free()
    item.datatype.Free()
    return Nest(datatype, places, extent)


def _blocks(item, starts, lengths):
    indices = [start + np.arange(length) for start, length in zip(starts, lengths, strict=True)]
    return (item.extent * np.concatenate(indices)[:, None] + item.places).ravel()


def _starts(rng, count, length):
    starts = length * rng.choice(count + int(rng.choice([0, 1, count])), count, replace=False)
    return (np.sort(starts) if rng.random() < 0.6 else starts).tolist()


def _contiguous(rng, basic, item, count, length):
    return item.datatype.Create_contiguous(count), item.row(count)


def _vector(rng, basic, item, count, length):
    stride = length + int(rng.integers(3))
    places = _blocks(item, stride * np.arange(count), [length] * count)
    return item.datatype.Create_vector(count, length, stride), places


def _indexed_block(rng, basic, item, count, length):
    starts = _starts(rng, count, length)
    return item.datatype.Create_indexed_block(length, starts), _blocks(item, starts, [length] * count)


def _indexed(rng, basic, item, count, length):
    starts, lengths = _starts(rng, count, length), [length, *rng.integers(0, length + 1, count - 1).tolist()]
    return item.datatype.Create_indexed(lengths, starts), _blocks(item, starts, lengths)


def _subarray(rng, basic, item, count, length):
    sizes, order = (count + int(rng.integers(2)), length + int(rng.integers(2))), str(rng.choice(["C", "F"]))
    grid = np.arange(np.prod(sizes)).reshape(sizes, order=order)
    chosen = grid[-count:, -length:].ravel(order)
    corner = sizes[0] - count, sizes[1] - length
    datatype = item.datatype.Create_subarray(sizes, (count, length), corner, getattr(MPI, f"ORDER_{order}"))
    return datatype, _blocks(item, chosen, [1] * len(chosen))


def _struct(rng, basic, item, count, length):
    """The item twice, on either side of a small nest."""
    other = random_nest(rng, basic, int(rng.integers(3)), 40)
    middle = count * item.extent + int(rng.integers(2))
    starts = [middle + other.extent, middle, 0]
    parts = [item.datatype, other.datatype, item.datatype]
    datatype = MPI.Datatype.Create_struct([1, 1, count], [start * basic.extent for start in starts], parts)
    other.datatype.Free()
    return datatype, np.concatenate([starts[0] + item.places, middle + other.places, item.row(count)])


_CONSTRUCTORS = (_contiguous, _vector, _indexed_block, _indexed, _subarray, _struct)
