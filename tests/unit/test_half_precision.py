"""The kernels for 16-bit floats round as NumPy does, for every value that the target may hold."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.operators import half_type

from osc_rdma import Win

EVERY_VALUE = np.arange(1 << 16, dtype="u2").view("f2")
MEANINGS = {"SUM": np.add, "PROD": np.multiply, "MIN": np.minimum, "MAX": np.maximum}


@pytest.mark.parametrize("operator", MEANINGS)
@given(bits=st.integers(0, 0xFFFF))
@example(bits=0x0001)  # the least subnormal
@example(bits=0x3800)  # a half, whose products tie
@example(bits=0x4C00)  # 16, which takes the greatest value to the tie with infinity
@example(bits=0x7C00)  # infinity
def test_every_value_combines_as_in_numpy(operator, bits):
    datatype, held, offered = half_type(), EVERY_VALUE.copy(), np.full(1 << 16, bits, "u2").view("f2")
    with np.errstate(all="ignore"):
        expected = MEANINGS[operator](held, offered)
    win = Win.Create(held)
    win.Lock(0)
    win.Accumulate([offered, datatype], 0, op=getattr(MPI, operator))
    win.Unlock(0)
    win.Free()
    if operator in ("MIN", "MAX"):  # MPI leaves open what they make of NaN, and which zero is less
        assert_array_equal(held[~np.isnan(expected)], expected[~np.isnan(expected)])
    else:
        assert_array_equal(np.isnan(held), np.isnan(expected))
        assert_array_equal(held.view("u2")[~np.isnan(held)], expected.view("u2")[~np.isnan(held)])
