"""Any sample: a strategy for nested ones, and what it means that one has come back equal. This module needs no MPI."""

import collections
import dataclasses
import datetime

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass
class Box:
    content: object


@dataclasses.dataclass
class Views:
    """Stands for a list of views of an array, or for the only one, until it has reached each rank."""

    array: np.ndarray
    forms: list

    def __iter__(self):
        for step, is_turned, repeats in self.forms:
            view = self.array[::step] if self.array.ndim else self.array
            view = view.T if is_turned else view
            yield np.broadcast_to(view, (repeats, *view.shape)) if repeats else view


def with_views(value):
    if isinstance(value, Views):
        return list(value) if len(value.forms) > 1 else next(iter(value))
    if isinstance(value, dict):
        return {key: with_views(each) for key, each in value.items()}
    if isinstance(value, (Pair, Box)):
        return type(value)(*map(with_views, value if isinstance(value, Pair) else [value.content]))
    return type(value)(map(with_views, value)) if isinstance(value, (list, tuple)) else value


DTYPES = st.sampled_from(["?", "u1", "i8", ">i2", "f2", "f8", "c8", "M8[s]", "U2", "S3", "i1,f4"]).map(np.dtype)
WHOLE_ARRAYS = arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4))
VIEW_FORMS = st.tuples(st.sampled_from([1, -1, 2]), st.booleans(), st.sampled_from([0, 0, 3]))
VIEWS = st.builds(Views, WHOLE_ARRAYS, st.lists(VIEW_FORMS, min_size=1, max_size=3))
TEXT = st.text(st.sampled_from("a\0é\ud800😀"), max_size=3)
KINDS = [
    *(st.none(), st.booleans(), st.integers(-5, 5), st.integers(), st.floats(), st.complex_numbers(), TEXT),
    *(st.binary(max_size=2), st.just(datetime.date(2020, 2, 29)), st.frozensets(st.integers(), max_size=2)),
    *(st.lists(st.integers(), max_size=3), st.lists(st.lists(st.floats(), max_size=2), max_size=2)),
    *(DTYPES.flatmap(arrays.from_dtype), WHOLE_ARRAYS, VIEWS),
    arrays.arrays("f4", st.tuples(st.integers(0, 3), st.just(2))),
]
VALUES = st.recursive(
    st.one_of(KINDS),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(st.sampled_from(["a", "b", 1]), inner),
        st.builds(Pair, inner, inner),
        st.builds(Box, inner),
    ),
    max_leaves=6,
)


@st.composite
def data_sets(draw):
    """Mostly with the same fields, each mostly of one kind, and then with one sample that may be anything."""
    first, second = (draw(st.sampled_from([*KINDS, VALUES])) for _ in range(2))
    forms = [first, st.tuples(first, second), st.fixed_dictionaries({"a": first, "b": second | VALUES})]
    samples = draw(st.lists(draw(st.sampled_from([*forms, st.builds(Pair, first, second)])), min_size=1, max_size=6))
    for odd in draw(st.lists(VALUES, max_size=1)):
        samples.insert(draw(st.integers(0, len(samples))), odd)
    return samples


def assert_equal(got, given, depth_of_fields=-1):
    """With the same types. But a store's field, down to that depth, may have become what NumPy makes of it."""
    if depth_of_fields >= 0 and isinstance(got, (np.ndarray, np.generic)) and type(got) is not type(given):
        assert isinstance(got, np.ndarray) or np.isscalar(given)
        return assert_equal(np.asarray(got), np.asarray(given))
    if depth_of_fields >= 0 and isinstance(given, (np.str_, np.bytes_)):
        return np.testing.assert_equal(got, given)
    assert type(got) is type(given)
    if isinstance(given, np.ndarray):
        assert (got.dtype, got.shape, got.tobytes()) == (given.dtype, given.shape, given.tobytes())
    elif isinstance(given, Box):
        assert_equal(got.content, given.content)
    elif isinstance(given, (dict, list, tuple)):
        assert len(got) == len(given)
        for key in given if isinstance(given, dict) else range(len(given)):
            assert_equal(got[key], given[key], -1 if isinstance(given, list) else depth_of_fields - 1)
    else:
        assert got == given or repr(got) == repr(given)  # the latter for what is not a number
