"""Epochs open and close as the standard says, and locks exclude whom they should."""

import time

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.windows import WORLD, expose, group_of, host_comm, keep_progressing, locked

needs_peer = pytest.mark.skipif(WORLD.size < 2, reason="needs two ranks")


def test_each_fence_completes_one_step_of_a_ring(any_flavor):
    with expose(any_flavor, np.zeros(2, "i8")) as w:
        w.win.Fence(MPI.MODE_NOPRECEDE | MPI.MODE_NOSTORE)
        for step in range(1, w.scaled(12, 4)):
            value = np.array([100 * step + w.rank])
            w.win.Put(value, w.right, w.at(w.right, step % 2))
            w.win.Fence(MPI.MODE_NOSTORE if step % 2 else 0)
            assert w.local[step % 2] == 100 * step + w.left
        w.win.Fence(MPI.MODE_NOPUT | MPI.MODE_NOSUCCEED)


def test_an_operation_after_a_fence_waits_for_a_late_targets_stores(flavor):
    with expose(flavor, np.zeros(1, "i8")) as w:
        got = np.zeros(1, "i8")
        if w.rank == 0:
            keep_progressing(0.02)
        w.local[0] = 5
        with w.epoch("fence"):
            w.win.Get(got, 0, w.at(0))
        assert got[0] == 5


def test_lock_and_free_may_follow_a_plain_fence(flavor):
    with expose(flavor, np.zeros(1, "i8")) as w:
        one = np.ones(1, "i8")
        w.win.Fence()
        with locked(w.win, w.right):
            w.win.Accumulate(one, w.right, w.at(w.right))
        w.win.Fence()
        w.win.Accumulate(one, w.right, w.at(w.right))
        w.win.Fence()
        assert w.local[0] == 2


@pytest.mark.parametrize("assertion", [0, MPI.MODE_NOCHECK], ids=["checked", "nocheck"])
def test_wait_and_test_complete_the_steps_of_a_ring(flavor, assertion):
    with (
        expose(flavor, np.zeros(1, "i8")) as w,
        group_of(WORLD, [w.left]) as origins,
        group_of(WORLD, [w.right]) as targets,
    ):
        for step, promise in enumerate([0, MPI.MODE_NOSTORE, 0, 0]):
            value = np.array([100 * step + w.rank])
            w.win.Post(origins, assertion | promise)
            if assertion:
                w.comm.Barrier()
            w.win.Start(targets, assertion)
            w.win.Put(value, w.right, w.at(w.right))
            w.win.Complete()
            if step % 2:
                while not w.win.Test():
                    pass
            else:
                assert w.win.Wait() is True
            assert w.local[0] == 100 * step + w.left
        with w.epoch("pscw"):  # the counts of posts must still agree
            w.win.Accumulate(value, w.right, w.at(w.right))
        assert w.local[0] == 2 * (300 + w.left)


def test_epochs_with_empty_groups_end_at_once():
    with expose("allocate", np.zeros(1)) as w:
        w.win.Post(MPI.GROUP_EMPTY, MPI.MODE_NOPUT)
        w.win.Start(MPI.GROUP_EMPTY)
        w.win.Complete()
        assert w.win.Test() is True


@needs_peer
def test_test_is_false_until_every_origin_has_completed():
    with expose("create", np.zeros(1)) as w, group_of(WORLD, range(1, w.size) if w.rank == 0 else [0]) as group:
        (w.win.Post if w.rank == 0 else w.win.Start)(group)
        if w.rank > 1:
            w.win.Complete()
        w.comm.Barrier()
        if w.rank == 0:
            assert w.win.Test() is False
        w.comm.Barrier()
        if w.rank < 2:
            (w.win.Wait if w.rank == 0 else w.win.Complete)()


@pytest.mark.skipif(WORLD.size != 2, reason="needs two ranks, which spin")
def test_one_test_is_enough_once_the_origin_is_known_to_have_completed():
    """The target hears of it through plain memory, so that no wait serves the origin's requests beforehand."""
    if host_comm().size < 2:
        pytest.skip("between hosts, the news can overtake the requests")
    with expose("create", np.zeros(1, "i8")) as w, group_of(WORLD, [1 - WORLD.rank]) as peer:
        if w.slow:
            pytest.skip("the origin would wait for the target's MPI")
        shared = MPI.Win.Allocate_shared(8, comm=WORLD)
        completed, late = np.frombuffer(shared.Shared_query(0)[0], "i8", 1), []
        completed[0] = 0
        for step in range(1, 50):
            (w.win.Post if w.rank else w.win.Start)(peer)
            w.comm.Barrier()
            if w.rank == 0:
                time.sleep(0.002)  # until the target's agent sleeps
                w.win.Accumulate(np.ones(1, "i8"), 1, w.at(1))
                w.win.Complete()
                completed[0] = step
                continue
            while completed[0] < step:
                pass
            if not w.win.Test():
                late.append(step)
                w.win.Wait()
            assert w.local[0] == step
        shared.Free()
        assert not late


@needs_peer
def test_a_post_that_arrives_epochs_early_is_kept_for_its_own_epoch(flavor):
    """The last rank posts at once. Rank 0 first runs epochs to itself and the other ranks, which post late."""
    with expose(flavor, np.zeros(1, "i8")) as w, group_of(WORLD, [0]) as first:
        last, one = w.size - 1, np.ones(1, "i8")
        if w.rank == last:
            w.win.Post(first)
        w.comm.Barrier()
        if 0 < w.rank < last:
            keep_progressing(0.02)
        if w.rank < last:
            w.local[0] = 10  # overwrites an accumulate that came too soon
            w.win.Post(first)
        if w.rank == 0:
            for target in range(w.size):
                with group_of(WORLD, [target]) as group:
                    w.win.Start(group)
                w.win.Accumulate(one, target, w.at(target), MPI.REPLACE)
                w.win.Complete()
        w.win.Wait()
        assert_array_equal(w.settled(), 1)


def _acquire(win, kind):
    win.Lock_all() if kind == "all" else win.Lock(0, MPI.LOCK_SHARED if kind == "shared" else MPI.LOCK_EXCLUSIVE)


def _release(win, kind):
    win.Unlock_all() if kind == "all" else win.Unlock(0)


@needs_peer
def test_conflicting_locks_wait_for_the_holder(flavor):
    """The holder writes only just before it releases, so a rank that gets in early reads the old value."""
    conflicts = [("exclusive", kind) for kind in ("exclusive", "shared", "all")]
    conflicts += [("shared", "exclusive"), ("all", "exclusive")]
    with expose(flavor, np.zeros(1, "i8")) as w:
        for turn, (held, wanted) in enumerate(conflicts, start=1):
            value = np.array([turn])
            if w.rank == 1:
                _acquire(w.win, held)
                w.comm.Barrier()
                keep_progressing(0.02)
                w.win.Put(value, 0, w.at(0))
                _release(w.win, held)
            else:
                w.comm.Barrier()
                value[0] = -1
                _acquire(w.win, wanted)
                w.win.Get(value, 0, w.at(0))
                _release(w.win, wanted)
            assert value[0] == turn, f"{wanted} got past {held}"
            w.comm.Barrier()


@needs_peer
def test_lock_returns_only_once_it_is_held():
    """Without any operation, so the lock can guard something outside the window."""
    with expose("create", np.zeros(1)) as w:
        if w.rank == 0:
            with locked(w.win, 1):
                w.comm.Barrier()
                keep_progressing(0.05)
                assert not w.comm.Iprobe(1), "rank 1 got the lock that rank 0 holds"
            w.comm.recv(source=1)
        else:
            w.comm.Barrier()
            if w.rank == 1:
                with locked(w.win, 1):
                    w.comm.send("inside", 0)


def test_compatible_locks_are_held_at_the_same_time(flavor):
    with expose(flavor, np.array([WORLD.rank])) as w:
        kind, got = ("all", "shared")[w.rank % 2], np.full((2, 1), -1)
        _acquire(w.win, kind)
        w.win.Get(got[0], 0, w.at(0))
        w.win.Flush(0)
        w.comm.Barrier()
        _release(w.win, kind)
        w.comm.Barrier()
        with locked(w.win, w.right):
            w.win.Get(got[1], w.right, w.at(w.right))
            w.win.Flush(w.right)
            w.comm.Barrier()
        assert_array_equal(got.ravel(), [0, w.right])


def test_locks_with_nocheck_leave_the_real_locks_usable(flavor):
    with expose(flavor, np.zeros(1, "i8")) as w:
        one = np.ones(1, "i8")
        for lock_type in (MPI.LOCK_SHARED, MPI.LOCK_EXCLUSIVE):
            w.win.Lock(w.right, lock_type, MPI.MODE_NOCHECK)
            w.win.Accumulate(one, w.right, w.at(w.right))
            w.win.Unlock(w.right)
            w.comm.Barrier()
        w.win.Lock_all(MPI.MODE_NOCHECK)
        w.win.Accumulate(one, w.right, w.at(w.right))
        w.win.Unlock_all()
        w.comm.Barrier()
        with locked(w.win, w.rank):
            assert w.local[0] == 3


def test_flushes_complete_what_they_promise_inside_an_epoch(any_flavor):
    with expose(any_flavor, np.zeros(4 * 600, "i8")) as w, w.epoch():
        flushes = [lambda: w.win.Flush(w.right), w.win.Flush_all, lambda: w.win.Flush_local(w.right)]
        for row, flush in enumerate([*flushes, w.win.Flush_local_all]):
            buffer, place = np.full(600, row + 1), w.at(w.right, 600 * row)
            w.win.Put(buffer, w.right, place)
            flush()
            buffer[:] = -1
            if row >= 2:
                w.win.Flush(w.right)
            w.comm.Barrier()
            w.win.Sync()
            assert_array_equal(w.local[600 * row :][:600], row + 1)
            w.win.Get(buffer, w.right, place)
            flush()
            assert_array_equal(buffer, row + 1)


@needs_peer
def test_a_rank_that_waits_for_a_lock_keeps_messages_moving():
    """The holder releases only after a large send, whose receiver is by then waiting for the lock."""
    with expose("allocate", np.zeros(1)) as w:
        message = np.full(1 << 19, w.rank)
        if w.rank == 0:
            with locked(w.win, 0):
                w.comm.Barrier()
                w.comm.Ssend(message, 1)
        elif w.rank == 1:
            request = w.comm.Irecv(message, 0)
            w.comm.Barrier()
            with locked(w.win, 0):
                request.Wait()
            assert not message.any()
        else:
            w.comm.Barrier()
