"""`osc_rdma_checks=lenient` allows erroneous calls that have a harmless meaning, and no others."""

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.windows import WORLD, expose, fails_with, hinted, hints_of, locked

from osc_rdma import Win

SETTING = "osc_rdma_checks=lenient"
VALUES = np.array([5, -6], "i8")


def set_checks(win, checks):
    with hinted(osc_rdma_checks=checks) as info:
        win.Set_info(info)


def test_other_types_are_refused_until_the_setting_is_made_and_then_copied_as_bytes(flavor):
    record = MPI.Datatype.Create_struct([1, 2], [0, 8], [MPI.DOUBLE, MPI.INT]).Commit()
    got, old = np.zeros(2, "i8"), np.zeros(2, "f8")
    with expose(flavor, np.array([0, 0, 0, 0, 0, 0, 7, 8, 9, 10])) as w:
        calls = [
            (w.win.Put, VALUES, w.right, (w.at(w.right), 2, MPI.DOUBLE)),
            (w.win.Rput, VALUES, w.right, (w.at(w.right, 2), 1, record)),
            (w.win.Accumulate, VALUES, w.right, (w.at(w.right, 4), 4, MPI.FLOAT), MPI.REPLACE),
            (w.win.Get, got, w.right, (w.at(w.right, 6), 4, MPI.INT)),
            (w.win.Get_accumulate, VALUES, old, w.right, w.at(w.right, 8)),
        ]
        with w.epoch():
            for call, *arguments in calls:
                with fails_with(MPI.ERR_TYPE, SETTING):
                    call(*arguments)
            set_checks(w.win, "lenient")
            for call, *arguments in calls:
                call(*arguments)
            set_checks(w.win, "strict")
            with fails_with(MPI.ERR_TYPE, SETTING):
                w.win.Put(*calls[0][1:])
        assert_array_equal(w.settled(), [5, -6, 5, -6, 5, -6, 7, 8, 14, 4])
        assert_array_equal([got, old.view("i8")], [[7, 8], [9, 10]])
    record.Free()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_floats_are_swapped_by_their_bits(flavor, dtype):
    new, zero, negative_zero, old = np.array([[2.5], [0.0], [-0.0], [9]], dtype)
    with expose(flavor, np.zeros(2, dtype)) as w:
        with w.epoch():
            with fails_with(MPI.ERR_TYPE, SETTING):
                w.win.Compare_and_swap(new, zero, old, w.right, w.at(w.right))
            set_checks(w.win, "lenient")
            w.win.Compare_and_swap(new, zero, old, w.right, w.at(w.right))
            w.win.Flush(w.right)
            w.win.Compare_and_swap(new, negative_zero, old, w.right, w.at(w.right, 1))
        assert_array_equal([*w.settled(), *old], [2.5, 0, 0])


def test_what_has_no_harmless_meaning_is_still_refused():
    with hinted(osc_rdma_checks="lenient") as info, expose("allocate", np.zeros(2, "i8"), info=info) as w:
        mistakes = [
            (MPI.ERR_RMA_RANGE, w.win.Put, VALUES, w.right, (8, 2, MPI.DOUBLE)),
            (MPI.ERR_BUFFER, w.win.Get, [np.zeros(1), 2, MPI.LONG], w.right),
            (MPI.ERR_TYPE, w.win.Put, VALUES, w.right, (0, 1, MPI.DOUBLE)),
            (MPI.ERR_TYPE, w.win.Accumulate, VALUES, w.right, (0, 2, MPI.DOUBLE)),
            (MPI.ERR_TYPE, w.win.Accumulate, b"abc", w.right, (0, 2, MPI.DOUBLE), MPI.REPLACE),
            (MPI.ERR_TYPE, w.win.Compare_and_swap, *np.ones((3, 1), "c16"), w.right),
        ]
        with w.epoch():
            for error_class, call, *arguments in mistakes:
                with fails_with(error_class, "^(?!.*lenient)"):
                    call(*arguments)
        assert_array_equal(w.settled(), 0)


def test_each_rank_has_its_own_setting_whose_default_is_the_variable(monkeypatch):
    checks = "lenient" if WORLD.rank == 0 else "strict"
    monkeypatch.setenv("OSC_RDMA_CHECKS", checks)
    with hinted(osc_rdma_checks="strict") as info:
        win, overridden = Win.Allocate(16, comm=WORLD), Win.Allocate(16, 1, info, WORLD)
    assert [hints_of(each)["osc_rdma_checks"] for each in (win, overridden)] == [checks, "strict"]
    if WORLD.rank == 0:
        with locked(win, 0):
            win.Put(VALUES, 0, (0, 2, MPI.DOUBLE))
        assert bytes(win.tomemory()) == VALUES.tobytes()
    win.Free()
    overridden.Free()
