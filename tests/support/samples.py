"""Data sets whose every sample any process can work out. This module needs no MPI."""

import numpy as np
from numpy.testing import assert_array_equal


def graph(number):
    """Every fifth has no nodes, and one in 50 is large."""
    nodes = 9000 if number % 50 == 49 else number * 7 % 5 * (1 + number % 4)
    return {
        "nodes": (number + np.arange(3 * nodes, dtype="f4")).reshape(nodes, 3),
        "edges": np.full(number % 3, number % 256, "u1"),
        "label": np.array(number),
    }


KINDS = {
    "dict": graph,
    "tuple": lambda number: tuple(graph(number).values()),
    "array": lambda number: graph(number)["nodes"],
    "fixed": lambda number: (np.full((2, 3), number, "i2"), np.array(number / 2)),
    "empty": lambda number: np.zeros((0, 2)),
}


def fields_of(sample):
    return sample if isinstance(sample, dict) else dict(enumerate(sample if type(sample) is tuple else [sample]))


def assert_same(sample, expected):
    assert type(sample) is type(expected)
    assert list(fields_of(sample)) == list(fields_of(expected))
    for key, array in fields_of(expected).items():
        assert_array_equal(fields_of(sample)[key], array, strict=True)


def assert_joined(taken, expected):
    for key, (values, offsets) in fields_of(taken).items():
        arrays = [np.atleast_1d(fields_of(sample)[key]) for sample in expected]
        assert_array_equal(values, np.concatenate(arrays), strict=True)
        assert_array_equal(offsets, np.cumsum([0, *map(len, arrays)]), strict=True)
    assert list(fields_of(taken)) == list(fields_of(expected[0]))
