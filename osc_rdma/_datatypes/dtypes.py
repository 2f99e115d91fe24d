"""NumPy's own instances of dtypes. This module needs no MPI."""

from __future__ import annotations

from typing import Any

import numpy as np


def canonical(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """A dtype that was pickled or swapped is a copy, for which `np.add.at` and others take paths many times slower."""
    is_plain = dtype.kind in "biufc" and dtype.isnative and dtype.metadata is None
    return np.dtype(dtype.type) if is_plain else dtype
