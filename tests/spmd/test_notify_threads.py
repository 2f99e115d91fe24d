"""A thread in `Wait_notify` outlives the counters that it began with."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from mpi4py import MPI
from support.windows import WORLD, expose, fails_with

from osc_rdma import Win

MANY = 1 << 17  # counters, whose memory returns to the system


def waiting(pool, win, index):
    future = pool.submit(win.Wait_notify, index)
    while not future.running():
        time.sleep(0.001)
    time.sleep(0.02)
    return future


def test_a_wait_goes_on_with_the_new_counters():
    with expose("allocate", np.zeros(1)) as w, ThreadPoolExecutor(1) as pool:
        w.win.Set_num_notify(MANY)
        future = waiting(pool, w.win, 1)
        for count in (2 * MANY, 2, MANY, 3):
            w.win.Set_num_notify(count)
        with w.epoch():
            w.win.Put_notify(np.ones(1), w.right, notification_idx=1)
        assert future.result() == 1


def test_a_wait_fails_when_its_counter_is_no_more():
    with expose("allocate", np.zeros(1)) as w, ThreadPoolExecutor(1) as pool:
        w.win.Set_num_notify(MANY)
        future = waiting(pool, w.win, MANY - 1)
        w.win.Set_num_notify(1)
        with fails_with(MPI.ERR_ARG, "has 1 notification counters"):
            future.result()


def test_a_wait_fails_when_its_window_is_freed():
    win = Win.Allocate(8, comm=WORLD)
    win.Set_num_notify(MANY)
    with ThreadPoolExecutor(1) as pool:
        future = waiting(pool, win, 0)
        win.Free()
        with fails_with(MPI.ERR_WIN, "freed"):
            future.result()
