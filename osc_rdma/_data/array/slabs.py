"""Cut an array into slabs, to bound what is held at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

SLAB_BYTES = 2 << 20

Slab = tuple[Any, ...]  # a slice for each axis, and then an ellipsis, with which even no axes give an array


def slabs(shape: Sequence[int], most: int) -> Iterator[Slab]:
    """Slabs of at most `most` elements, or else of one. In C order, each follows the last."""
    if math.prod(shape) <= max(most, 1):
        yield (*(slice(0, length) for length in shape), ...)
        return
    first, *others = shape
    step = max(most // math.prod(others), 1)
    for start in range(0, first, step):
        for inner in slabs(others, most):
            yield (slice(start, min(start + step, first)), *inner)
