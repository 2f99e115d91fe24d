"""Layouts by how their datatypes were made, for programs that make the same datatype again for each operation."""

from __future__ import annotations

from collections.abc import Hashable

from mpi4py import MPI

from osc_rdma._datatypes.layout import Layout

_MOST_ARGUMENTS = 64  # of one constructor; longer lists would cost as much to compare as to flatten
_MOST_RUNS = 1 << 18
_LEAST_WEIGHT = 64


def recipe_of(datatype: MPI.Datatype) -> Hashable:
    """Equal only for datatypes with the same constructors and arguments. None if it is not worth having."""
    if datatype.is_predefined:
        return datatype.handle
    *counts, combiner = datatype.Get_envelope()
    if sum(counts) > _MOST_ARGUMENTS:
        return None
    integers, addresses, large, parts = datatype.Get_contents()
    try:
        inner = tuple(map(recipe_of, parts))
    finally:
        for part in parts:
            if not part.is_predefined:
                part.Free()
    return None if None in inner else (combiner, tuple(integers), tuple(addresses), tuple(large), inner)


class Known:
    """It forgets everything when it is full."""

    def __init__(self) -> None:
        self.layouts: dict[Hashable, Layout] = {}
        self._weight = 0

    def add(self, recipe: Hashable, layout: Layout, runs: int) -> None:
        if recipe is None or runs > _MOST_RUNS:
            return
        if self._weight + runs > _MOST_RUNS:
            self.layouts, self._weight = {}, 0
        self.layouts[recipe] = layout
        self._weight += max(runs, _LEAST_WEIGHT)
