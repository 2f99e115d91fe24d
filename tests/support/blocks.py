"""Random arrays in blocks, and random indices, which Hypothesis draws on rank 0 for all ranks."""

import contextlib
import math
import os
from typing import NamedTuple

import numpy as np
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from osc_rdma import GlobalArray
from support.arrays import is_slow
from support.windows import WORLD


class Blocks(NamedTuple):
    shape: tuple
    dtype: str
    grid: tuple
    ghosts: tuple
    periodic: tuple

    def whole(self, seed=0):
        return np.random.default_rng(seed).integers(1, 100, self.shape).astype(self.dtype)

    def filled(self, whole):
        """Collective."""
        array = GlobalArray(self.shape, self.dtype, WORLD, self.grid, self.ghosts, self.periodic)
        array.local[...] = whole[array.local_slices]
        array.sync()
        return array


@st.composite
def blocks(draw, dtypes=("u1", "i2", "f4", "i8", "c16"), least_halo=0):
    """Axes are short, so that many blocks are empty or narrower than their halo."""
    shape = draw(npst.array_shapes(max_dims=4, min_side=draw(st.sampled_from([1, 2, 2, 3, 0])), max_side=7))
    grid, left = [], WORLD.size
    for _ in shape[1:]:
        grid.append(draw(st.sampled_from([count for count in range(1, left + 1) if left % count == 0])))
        left //= grid[-1]
    ghosts = [
        draw(st.integers(least_halo if axis == 0 else 0, 4 if len(shape) < 4 else 2)) for axis in range(len(shape))
    ]
    periodic = [draw(st.booleans()) for _ in shape]
    dtype, grid = draw(st.sampled_from(dtypes)), draw(st.permutations([*grid, left]))
    return Blocks(shape, dtype, tuple(grid), tuple(draw(st.permutations(ghosts))), tuple(periodic))


@st.composite
def indices(draw, shape):
    """Basic ones, and mixtures of those with index arrays and masks."""
    if not math.prod(shape) or draw(st.booleans()):
        return draw(npst.basic_indices(shape, allow_newaxis=True))
    points = draw(npst.array_shapes(max_dims=2, max_side=4))
    entries, axis, has_mask = [], 0, draw(st.booleans())
    while axis < len(shape):
        length, kind = shape[axis], draw(st.sampled_from(["slice", "integer", "array", "array", "new"]))
        numbers = st.integers(-length, length - 1)
        if kind == "array" and has_mask:
            entries.append(draw(npst.arrays(bool, shape[axis : axis + draw(st.integers(1, 2))])))
            entries += [draw(st.slices(each)) for each in shape[axis + entries[-1].ndim :]]
            break
        if kind == "array":
            own_shape = draw(npst.broadcastable_shapes(points, max_dims=len(points), max_side=1) | st.just(points))
            entries.append(draw(npst.arrays(draw(st.sampled_from(["i8", "i2"])), own_shape, elements=numbers)))
        else:
            entries.append(None if kind == "new" else draw(numbers if kind == "integer" else st.slices(length)))
        axis += kind != "new"
    entries = entries[: draw(st.integers(1, len(entries)))] if draw(st.booleans()) else entries
    return entries[0] if len(entries) == 1 else tuple(entries)


def with_indices(arrays):
    return arrays.flatmap(lambda each: st.tuples(st.just(each), st.lists(indices(each.shape), min_size=4, max_size=4)))


def examples(strategy, count, number=None):
    """Collective. They are drawn first, since ranks could not follow a rank 0 that replays and shrinks.

    With a `number` for a seed, they are always the same.
    """
    count = int(os.environ.get("OSC_RDMA_TEST_EXAMPLES", count // 5 if is_slow() else count))
    drawn = []

    @settings(max_examples=count, database=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(strategy)
    def draw(example):
        drawn.append(example)

    if WORLD.rank == 0:
        (draw if number is None else seed(number)(draw))()
    return WORLD.bcast(drawn)


@contextlib.contextmanager
def naming(*example):
    try:
        yield
    except Exception:
        print("the example:", *map(repr, example))
        raise
