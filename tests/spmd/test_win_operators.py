"""Every predefined operator on every predefined type: NumPy's answer where MPI allows it, ERR_OP where not."""

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.operators import BASIC_TYPES, BITWISE, LOCATING, MEANINGS, combined
from support.windows import expose, fails_with

CASES = [(basic, operator) for basic in BASIC_TYPES for operator in basic.operators]
COUNT, SLOT = 37, 37 * 32  # enough elements for a vector loop and its remainder; room for the widest type


@pytest.mark.parametrize(
    ("flavor", "call"),
    [
        ("allocate", "Accumulate"),
        ("allocate", "Get_accumulate"),
        ("allocate", "Fetch_and_op"),
        ("create", "Get_accumulate"),
        ("dynamic", "Fetch_and_op"),
    ],
)
def test_allowed_operators_agree_with_numpy(flavor, call):
    random, count = np.random.default_rng(7), 1 if call == "Fetch_and_op" else COUNT
    cases = [case for case in CASES if (call, case[1]) != ("Accumulate", "NO_OP")]
    held, offered, results = np.zeros((3, len(cases), SLOT), "u1")

    def typed(slots, index):
        return slots[index].view("u1")[: count * cases[index][0].dtype.itemsize].view(cases[index][0].dtype)

    for index, (basic, _) in enumerate(cases):
        typed(held, index)[:], typed(offered, index)[:] = basic.sample(random, count), basic.sample(random, count)
    with expose(flavor, held.ravel()) as w:
        with w.epoch():
            for index, (basic, operator) in enumerate(cases):
                target = w.rank if w.slow and index % 23 else w.right  # all ranks hold the same values
                buffers = [[slots[index], count, basic.datatype] for slots in (offered, results)]
                buffers = buffers[:1] if call == "Accumulate" else buffers
                getattr(w.win, call)(*buffers, target, w.at(target, index * SLOT), getattr(MPI, operator))
        final = w.settled().reshape(-1, SLOT)
    for index, (basic, operator) in enumerate(cases):
        expected = combined(operator, typed(held, index), typed(offered, index))
        assert np.array_equal(typed(final, index), expected), f"{operator} on {basic.name}"
        assert not final[index, expected.nbytes :].any(), f"{operator} on {basic.name} wrote past its end"
        if call != "Accumulate":
            assert np.array_equal(typed(results, index), typed(held, index)), f"{operator} on {basic.name}"


def _is_forbidden(basic, operator):
    """Integer types outside C's, and BYTE, are left out: treating them as any other integer is harmless."""
    return operator not in basic.operators and (basic.dtype.kind not in "iu" or operator in LOCATING)


def test_forbidden_operators_are_refused():
    source, result = np.ones((2, 32), "u1")
    with expose("allocate", np.zeros(32, "u1")) as w:
        with w.epoch():
            for basic in BASIC_TYPES:
                for operator in MEANINGS:
                    if _is_forbidden(basic, operator) and not (basic.dtype.kind == "b" and operator in BITWISE):
                        origin, op = [source, 1, basic.datatype], getattr(MPI, operator)
                        with fails_with(MPI.ERR_OP, operator):
                            w.win.Accumulate(origin, w.right, 0, op)
                        with fails_with(MPI.ERR_OP, operator):
                            w.win.Fetch_and_op(origin, [result, 1, basic.datatype], w.right, 0, op)
        assert_array_equal(w.settled(), 0)


def test_operators_that_accumulate_cannot_use_are_refused():
    user_defined = MPI.Op.Create(lambda source, target, datatype: None, commute=True)
    with expose("allocate", np.zeros(1, "i8")) as w:
        with w.epoch():
            for op in (user_defined, MPI.OP_NULL, MPI.NO_OP):
                for call in (w.win.Accumulate, w.win.Raccumulate):
                    with fails_with(MPI.ERR_OP):
                        call(np.ones(1, "i8"), w.right, 0, op)
        assert_array_equal(w.settled(), 0)
    user_defined.Free()


def test_char_and_byte_accumulate_as_integers():
    with expose("allocate", np.array([20, 100], "u1")) as w:
        with w.epoch():
            w.win.Accumulate([np.array([3], "u1"), MPI.CHAR], w.right, 0, MPI.SUM)
            w.win.Accumulate([np.array([200], "u1"), MPI.BYTE], w.right, 1, MPI.MAX)
        assert_array_equal(w.settled(), [23, 200])


def test_no_op_ignores_its_origin(flavor):
    with expose(flavor, np.arange(1, 5, dtype="i")) as w:
        absent, aliased = np.zeros((2, 4), "i")
        with w.epoch():
            w.win.Get_accumulate([None, 0, MPI.INT], absent, w.right, (w.at(w.right), 4, MPI.INT), MPI.NO_OP)
            w.win.Get_accumulate(aliased, aliased, w.right, w.at(w.right), MPI.NO_OP)
        assert_array_equal([absent, aliased, w.settled()], [[1, 2, 3, 4]] * 3)


def test_pair_types_leave_the_holes_between_their_members_alone(flavor):
    pair = np.dtype([("value", "h"), ("hole", "h"), ("index", "i")])
    with expose(flavor, np.array([(5, 77, 9)] * 3, pair).view("u1")) as w:
        offered = np.array([(6, 0, 1), (5, 0, 2), (4, 0, 3)], pair).view("u1")
        with w.epoch():
            w.win.Accumulate([offered, 3, MPI.SHORT_INT], w.right, w.at(w.right), MPI.MAXLOC)
        assert w.settled().view(pair).tolist() == [(6, 77, 1), (5, 77, 2), (5, 77, 9)]
