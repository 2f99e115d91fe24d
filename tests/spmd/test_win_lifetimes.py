"""Memory lives as long as something may touch it, and no longer."""

import gc
import weakref

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.process import MIB, Usage
from support.windows import FLAVORS, WORLD, expose, host_comm, locked

from osc_rdma import Win


def test_temporary_buffers_live_until_their_operations_complete(flavor):
    with expose(flavor, np.zeros(6 * 20_000, "i8")) as w:
        lengths, expected = [1, 500, w.scaled(20_000, 2000)] * 2, np.zeros((6, 20_000), "i8")
        with w.epoch("fence"):
            for row, length in enumerate(lengths):
                call = w.win.Put if row < 3 else w.win.Accumulate
                call(np.full(length, row + 1), w.right, w.at(w.right, 20_000 * row))
                np.full(length, -1)  # would reuse the source's memory, had it been released
                expected[row, :length] = row + 1
        with w.epoch("fence"):
            w.win.Get(np.zeros(500, "i8"), w.right, w.at(w.right, 20_000))
            bystander = np.zeros(500, "i8")
        assert_array_equal(bystander, 0)
        assert_array_equal(w.settled(), expected.ravel())


def test_buffers_are_released_by_the_flush(flavor):
    with expose(flavor, np.zeros(4000)) as w, w.epoch():
        source, result = np.ones(2000), np.zeros(2000)
        references = [weakref.ref(source), weakref.ref(result)]
        w.win.Put(source, w.right, w.at(w.right))
        w.win.Get(result, w.right, w.at(w.right, 2000))
        w.win.Flush(w.right)
        del source, result
        assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize("ending", ["created", "detached", "left attached"])
def test_exposed_memory_is_held_exactly_while_it_is_exposed(ending):
    memory = np.zeros(4)
    reference = weakref.ref(memory)
    win = Win.Create(memory, comm=WORLD) if ending == "created" else Win.Create_dynamic(comm=WORLD)
    if ending != "created":
        win.Attach(memory)
    del memory
    assert reference() is not None
    win.Detach(reference()) if ending == "detached" else win.Free()
    assert reference() is None
    win.free()


def test_views_outlive_free_and_later_windows():
    views = []
    for number, allocate in enumerate([Win.Allocate, Win.Allocate_shared] * 2):
        win = allocate(1 << 16, comm=host_comm())
        views.append(np.frombuffer(win.tomemory() if number < 2 else win, "i8"))
        views[-1][:] = number
        win.Free()
    del win
    gc.collect()
    for number, view in enumerate(views):
        view += 1
        assert_array_equal(view, number + 1)


def test_a_view_of_a_peers_memory_outlives_free():
    with expose("shared", np.full(1000, host_comm().rank)) as w:
        view, peer = np.frombuffer(w.win.Shared_query(w.right)[0], "i8"), w.right
    del w
    with expose("shared", np.full(1000, -1)):
        assert_array_equal(view, peer)


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::RuntimeWarning")
def test_dropping_a_window_starts_no_collective_and_leaves_it_reachable():
    local, value = np.zeros(1, "i8"), np.array([3])
    win = Win.Create(local, comm=WORLD)
    if WORLD.rank == 0:
        handle = win.handle
        del win
        gc.collect()
    WORLD.Barrier()
    if WORLD.rank == 0:
        win = Win.fromhandle(handle)
    with locked(win, 0, MPI.LOCK_SHARED):
        win.Accumulate(value, 0)
    win.Free()
    assert local[0] == (3 * WORLD.size if WORLD.rank == 0 else 0)


def test_windows_that_come_and_go_leak_nothing():
    def cycle():
        for flavor in FLAVORS:
            with expose(flavor, np.ones(4 * MIB, "u1")) as w, w.epoch():
                w.win.Put(b"12345678", w.right, w.at(w.right))
        return w.slow

    cycles = 2 if WORLD.allreduce(cycle()) else 4
    before = Usage.now()
    for _ in range(cycles):
        cycle()
    growth = before.growth()
    assert growth.descriptors < cycles
    assert growth.mappings < 3 * cycles + 4
    assert growth.resident < 24 * MIB
