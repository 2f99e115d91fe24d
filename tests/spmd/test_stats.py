"""`Win.stats` counts what this rank has sent through each transport."""

import numpy as np
from mpi4py import MPI
from support.windows import expose, fails_with, hints_of, transports_of


def total(win, column):
    return sum(row[column] for row in win.stats().values())


def test_a_new_window_lists_its_transports_with_zeros():
    with expose("create", np.zeros(1)) as w:
        zeros = {"operations": 0, "bytes": 0, "waits": 0}
        assert w.win.stats() == dict.fromkeys(transports_of(w.win) - {""}, zeros)


def test_puts_and_gets_count_at_their_origin_alone(any_flavor):
    with expose(any_flavor, np.zeros(20_000)) as w:
        with w.epoch():
            if w.rank == 0:
                w.win.Put(np.ones(3), w.left, w.at(w.left))
                w.win.Get(np.empty(10_000), w.left, w.at(w.left, 3))
                w.win.Put(np.ones(1), MPI.PROC_NULL)
                with fails_with(MPI.ERR_RMA_RANGE):
                    w.win.Put(np.ones(20_001), w.left, w.at(w.left))
        w.comm.Barrier()
        assert (total(w.win, "operations"), total(w.win, "bytes")) == ((2, 80_024) if w.rank == 0 else (0, 0))


def test_an_accumulate_in_fragments_counts_as_a_get_and_a_put(flavor):
    with expose(flavor, np.zeros(4)) as w:
        with w.epoch():
            w.win.Accumulate(np.ones(4), w.right, w.at(w.right))
        trips = 2 if hints_of(w.win)["osc_rdma_accumulate"] == "fragments" else 1
        assert (total(w.win, "operations"), total(w.win, "bytes")) == (trips, trips * 32)


def test_only_a_flush_that_takes_a_round_trip_is_a_wait(flavor):
    with expose(flavor, np.zeros(1)) as w, w.epoch():
        before = total(w.win, "waits")
        w.win.Put(np.ones(1), w.right, w.at(w.right))
        w.win.Flush(w.right)
        (used,) = (name for name, row in w.win.stats().items() if row["operations"])
        assert (total(w.win, "waits") > before) == (used not in ("shm", "cma"))
