"""Global arrays that begin as a known NumPy array."""

import functools

import numpy as np

from osc_rdma import GlobalArray
from support.windows import WORLD, expose

SPLITS = ("even", "uneven", "last")


@functools.cache
def is_slow():
    """Collective at the first call: whether a round trip may take milliseconds."""
    with expose("allocate", np.zeros(1)) as exposed:
        return exposed.slow


def spread(whole, split):
    """Collective. With "last" one rank owns all rows; with "uneven" the parts grow, and rank 1 of many has none."""
    if split == "even":
        return GlobalArray.from_local(np.array_split(whole, WORLD.size)[WORLD.rank])
    weights = np.arange(WORLD.size) + 1
    if split == "last":
        weights[:-1] = 0
    elif WORLD.size > 2:
        weights[1] = 0
    return GlobalArray.from_local(np.split(whole, weights.cumsum()[:-1] * len(whole) // weights.sum())[WORLD.rank])


def settled(array):
    """Collective: a copy of this rank's rows, once all ranks have finished writing."""
    array.sync()
    values = array.local.copy()
    array.sync()
    return values
