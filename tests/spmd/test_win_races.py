"""Races that last nanoseconds on mapped memory. All ranks keep at it for a while, so that they surely meet."""

import time

import numpy as np
from numpy.testing import assert_array_equal
from support.windows import WORLD, dynamic_over, expose

import osc_rdma


def turns():
    WORLD.Barrier()
    deadline = time.monotonic() + 0.25
    while time.monotonic() < deadline:
        yield


def test_no_accumulate_is_lost_when_all_ranks_hammer_one_place():
    with expose("allocate", np.zeros(500, "i8")) as w:
        ones, count = np.ones(500, "i8"), 0
        with w.epoch():
            for _ in turns():
                for _ in range(w.scaled(50, 1)):
                    w.win.Accumulate(ones, 0)
                    count += 1
        total = WORLD.allreduce(count)
        assert_array_equal(w.settled(), total if w.rank == 0 else 0)


def test_a_region_is_always_found_while_its_table_shifts_beneath_the_reader():
    pool = osc_rdma.zeros(50, "i8")
    pool[:] = np.arange(50)
    words, seen = [pool[index : index + 1] for index in range(50)], np.zeros((40, 1), "i8")
    with dynamic_over(pool) as w:
        for word in words[10:]:
            w.win.Attach(word)
        with w.epoch():
            for _ in turns():
                if w.rank == 0:
                    for change in (w.win.Attach, w.win.Detach):
                        for word in words[:10]:
                            change(word)
                    w.win.Flush(0)
                    continue
                for index, row in enumerate(seen, 10):
                    w.win.Get(row, 0, w.at(0, index))
                w.win.Flush(0)
                assert seen[:, 0].tolist() == list(range(10, 50))
