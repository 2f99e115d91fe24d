"""What all checks share. A check is a collective function, named for what must hold.

It uses no `assert`, which `-O` strips, and no `Comm.allreduce`, whose first call blocks with the GIL held and so stops
a transport that is served by Python threads.
"""

from __future__ import annotations

import numpy as np
from mpi4py import MPI
from numpy.typing import ArrayLike, NDArray

Bytes = NDArray[np.uint8]
WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
LEFT, RIGHT = (RANK - 1) % SIZE, (RANK + 1) % SIZE


class Failure(Exception):
    """The transport gave a wrong answer."""


def require_equal(found: ArrayLike, expected: ArrayLike, what: str) -> None:
    got, wanted = (each.ravel() for each in np.broadcast_arrays(found, expected))
    if len(wrong := np.flatnonzero(got != wanted)):
        first = wrong[0]
        where = f" at index {first} ({len(wrong)} of {len(got)} are wrong)" if len(got) > 1 else ""
        raise Failure(f"{what}: found {got[first]} instead of {wanted[first]}{where}")


def require_permutation(tickets: list[int]) -> int:
    """Collective: the ranks have drawn each number from 0 on exactly once. Return how many there are."""
    drawn = sorted(ticket for each in WORLD.allgather(tickets) for ticket in each)
    require_equal(drawn, np.arange(len(drawn)), "the sorted tickets of all ranks")
    return len(drawn)


def noise(size: int, *seed: int) -> Bytes:
    """Bytes that any rank can compute. None is 0 or 255, so against those a byte that never arrived always shows."""
    return np.random.default_rng([size, *seed]).integers(1, 255, size, np.uint8)
