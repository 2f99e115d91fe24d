"""A neighbour's ordinary memory is reached by system calls when requests are sparse, and by messages when dense."""

import os
import time

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.interrupt import stopped
from support.windows import WORLD, expose

pytestmark = pytest.mark.parametrize("flavor", ["create", "dynamic"])


def has_both_ways(w):
    return w.size > 1 and w.transports == {"shm", "cma", "fifo"}


@pytest.mark.unchecked("the checker needs the target")
def test_sparse_operations_need_nothing_of_the_target(flavor):
    one, old, got = np.ones(1, "i8"), np.zeros(1, "i8"), np.zeros(2, "i8")
    with expose(flavor, np.array([10, 20])) as w:
        is_possible = has_both_ways(w)
        pid = WORLD.allgather(os.getpid())[-1]
        if is_possible and w.rank == 0:
            with w.epoch():
                w.win.Get(got, w.left, w.at(w.left))  # which opens the target's files
                with stopped(pid):
                    for call, arguments in (
                        (w.win.Put, (one, w.left, w.at(w.left))),
                        (w.win.Fetch_and_op, (one, old, w.left, w.at(w.left, 1))),
                        (w.win.Accumulate, (old, w.left, w.at(w.left), MPI.MAX)),
                        (w.win.Get, (got, w.left, w.at(w.left))),
                    ):
                        call(*arguments)
                        w.win.Flush(w.left)
            assert got.tolist() == [20, 21]
            assert w.win.stats()["fifo"]["operations"] == 0
    if not is_possible:
        pytest.skip("needs cma and fifo")


def test_accumulates_stay_atomic_and_ordered_while_the_way_changes(flavor):
    """Each burst begins unaided and goes on by messages. A pause with no flush must not let the next one overtake."""
    one, steps, bursts = np.ones(1, "i8"), np.arange(1, 41).reshape(-1, 1), 30
    with expose(flavor, np.zeros(1 + WORLD.size, "i8")) as w:
        bursts = w.scaled(bursts, 1)
        own, seen = w.at(0, 1 + w.rank), np.zeros((len(steps), 1), "i8")
        with w.epoch():
            for _ in range(bursts):
                for index, step in enumerate(steps):
                    w.win.Accumulate(one, 0, w.at(0))
                    w.win.Fetch_and_op(step, seen[index], 0, own, MPI.REPLACE)
                    if index > 30:
                        time.sleep(1e-5)
                w.win.Flush(0)
                assert_array_equal(seen[1:], steps[:-1])
        expected = [w.size * bursts * len(steps)] + w.size * [40]
        assert_array_equal(w.settled(), expected if w.rank == 0 else 0)


def buffer_like(w):
    """Collective: half a page from the left rank's words, since at some distances `cma` is passed over as slow."""
    theirs = WORLD.allgather(MPI.Get_address(w.local[1:]))[w.left]
    room = np.zeros(w.local.size + 512, "i8")
    return room[(theirs + 2048 - MPI.Get_address(room)) % 4096 // 8 :][: w.local.size - 1]


def put_and_get_back(w, buffer, rounds):
    for number in range(rounds):
        buffer[:] = data = np.arange(buffer.size) + number
        w.win.Put(buffer, w.left, w.at(w.left, 1))
        w.win.Flush(w.left)
        buffer[:] = -1
        w.win.Get(buffer, w.left, w.at(w.left, 1))
        w.win.Flush(w.left)
        assert_array_equal(buffer, data)


def operations(w, transport):
    return w.win.stats()[transport]["operations"]


@pytest.mark.parametrize("words", [512, 3000, 16383])
def test_middling_transfers_go_by_messages_to_a_target_that_waits(flavor, words):
    with expose(flavor, np.zeros(1 + words, "i8")) as w:
        if not has_both_ways(w):
            pytest.skip("needs cma and fifo")
        if w.win._core.domain.team.oversubscribed:
            pytest.skip("in a crowd, a rank that waits falls asleep at once")

        def as_the_target_begins_to_wait(transfer):
            WORLD.Barrier()
            if w.rank == 0:
                with w.epoch():
                    transfer(buffer, w.left, w.at(w.left, 1))
            w.win.Fence(MPI.MODE_NOSUCCEED)

        buffer, number = buffer_like(w), 0
        with w.epoch():  # Only through a link can the origin see that the target waits. This one operation opens it.
            w.win.Compare_and_swap(np.zeros(1, "i8"), np.ones(1, "i8"), np.zeros(1, "i8"), w.left, w.at(w.left))
        while WORLD.bcast(operations(w, "fifo") < 20):
            number += 1
            buffer[:] = data = np.arange(words) + number
            as_the_target_begins_to_wait(w.win.Put)
            buffer[:] = -1
            as_the_target_begins_to_wait(w.win.Get)
            assert_array_equal(buffer, data if w.rank == 0 else -1)
        assert_array_equal(w.settled()[1:], data * (w.rank == w.size - 1))


def test_middling_transfers_leave_a_target_alone_that_does_not_wait(flavor):
    with expose(flavor, np.zeros(1 + 3000, "i8")) as w:
        if not has_both_ways(w):
            pytest.skip("needs cma and fifo")
        buffer = buffer_like(w)
        if w.rank == w.size - 1:
            WORLD.send(None, 0)  # until now it may have been waiting in that collective
        if w.rank == 0:
            WORLD.recv(source=w.size - 1)
            with w.epoch():
                put_and_get_back(w, buffer, rounds=500)
                w.win.Put(np.ones(1, "i8"), w.left, w.at(w.left))
            assert operations(w, "cma") > 5 * operations(w, "fifo")
        while w.rank == w.size - 1 and not w.local[0]:
            time.sleep(0.001)
