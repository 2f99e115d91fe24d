"""Notified access: a counter of the target moves once the data is there."""

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.windows import EPOCHS, WORLD, expose, fails_with


@pytest.mark.parametrize("count", [1, 1500, 70_000])
def test_the_data_is_there_when_the_counter_moves(any_flavor, count):
    with expose(any_flavor, np.zeros(count, np.int64)) as w:
        w.win.Set_num_notify(2)
        with w.epoch():
            for turn in range(1, w.scaled(20, 2) + 1):
                w.win.Put_notify(np.full(count, turn), w.right, w.at(w.right))
                assert w.win.Wait_notify(0, turn) == turn
                assert_array_equal(w.local, turn)
                w.win.Put_notify(b"", w.left, notification_idx=1)
                w.win.Wait_notify(1, turn)


@pytest.mark.parametrize("count", [1, 1500, 70_000])
def test_the_data_has_been_read_when_the_counter_moves(flavor, count):
    with expose(flavor, np.arange(count)) as w:
        w.win.Set_num_notify(1)
        result = np.zeros(count, int)
        with w.epoch():
            w.win.Get_notify(result, w.right, w.at(w.right))
            w.win.Wait_notify()
            w.local[:] = -1
        assert_array_equal(result, np.arange(count))


@pytest.mark.parametrize("epoch", EPOCHS)
def test_a_strided_put_counts_once_in_every_kind_of_epoch(flavor, epoch):
    count = 20_000
    with expose(flavor, np.zeros(2 * count)) as w:
        w.win.Set_num_notify(1)
        every_other = MPI.DOUBLE.Create_vector(count, 1, 2).Commit()
        with w.epoch(epoch):
            w.win.Put_notify(np.ones(count), w.right, (w.at(w.right), 1, every_other))
        every_other.Free()
        assert_array_equal(w.settled(), np.tile([1, 0], count))
        assert w.win.Wait_notify() == 1


def test_each_counter_adds_up_its_own_notifications(flavor):
    with expose(flavor, np.zeros(1)) as w:
        w.win.Set_num_notify(3 if w.rank == 0 else 0)
        with w.epoch():
            for index in (2, 0, 2):
                w.win.Put_notify(b"", 0, None, index)
            w.win.Put_notify(b"", MPI.PROC_NULL)
            if w.rank == 0:
                assert w.win.Wait_notify(2, 2 * w.size) == 2 * w.size
                assert [w.win.Get_notify_value(index) for index in range(3)] == [w.size, 0, 2 * w.size]
                assert w.win.Reset_notify_value(2) == 2 * w.size
                assert [w.win.Get_notify_value(index) for index in range(3)] == [w.size, 0, 0]


def test_a_reset_loses_no_notification():
    with expose("allocate", np.zeros(1)) as w:
        w.win.Set_num_notify(1)
        count, seen = w.scaled(2000, 10), 0
        with w.epoch():
            for _ in range(count):
                w.win.Put_notify(b"", w.right)
                seen += w.win.Reset_notify_value()
            assert w.win.Wait_notify(0, count - seen) == count - seen


def test_new_counters_are_zero(flavor):
    with expose(flavor, np.zeros(1)) as w:
        for count in (1, 1000, 2):
            w.win.Set_num_notify(count)
            assert w.win.Get_notify_value(count - 1) == 0
            w.comm.Barrier()
            with w.epoch():
                w.win.Put_notify(b"", w.right, None, count - 1)
                w.win.Put_notify(b"", w.right, None, 0)


def test_a_refused_put_neither_writes_nor_counts(flavor):
    with expose(flavor, np.zeros(1)) as w:
        with w.epoch(), fails_with(MPI.ERR_ARG, "0 notification counters"):
            w.win.Put_notify(np.ones(1), w.right, w.at(w.right))
        w.win.Set_num_notify(1)
        with fails_with(MPI.ERR_RMA_SYNC):
            w.win.Put_notify(np.ones(1), w.right, w.at(w.right))
        with w.epoch():
            for index in (-1, 1):
                with fails_with(MPI.ERR_ARG, f"none with index {index}"):
                    w.win.Put_notify(np.ones(1), w.right, w.at(w.right), index)
                with fails_with(MPI.ERR_ARG, f"none with index {index}"):
                    w.win.Wait_notify(index)
            with fails_with(MPI.ERR_RMA_RANGE):
                w.win.Put_notify(np.ones(2), w.right, w.at(w.right))
        assert_array_equal(w.settled(), 0)
        assert w.win.Get_notify_value() == 0


def test_a_bad_number_of_counters_fails_on_all_ranks_and_keeps_the_old_ones():
    with expose("allocate", np.zeros(1)) as w:
        w.win.Set_num_notify(1)
        with fails_with(MPI.ERR_ARG, "negative"):
            w.win.Set_num_notify(-1 if WORLD.rank == 0 else 5)
        with w.epoch():
            w.win.Put_notify(b"", w.right)
            assert w.win.Wait_notify() == 1
