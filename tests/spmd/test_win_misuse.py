"""An erroneous call raises the right error class with its cause, writes nothing, and leaves the window usable."""

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.windows import EPOCHS, WORLD, describe, expose, fails_with, group_of, locked

from osc_rdma import Win

LENGTH = 512


@pytest.fixture
def w(flavor):
    """A window of zeros, which must be unchanged and in working order after the test."""
    with expose(flavor, np.zeros(LENGTH, "i8")) as exposed:
        yield exposed
        one = np.ones(1, "i8")
        exposed.comm.Barrier()
        with locked(exposed.win, exposed.right):
            exposed.win.Accumulate(one, exposed.right, exposed.at(exposed.right, 1))
        assert_array_equal(exposed.settled(), np.arange(LENGTH) == 1)


def assert_every_operation_fails(win, rank, displacement, error_class, message=""):
    source, compare, result = np.array([[7], [0], [-1]])
    buffers = {"Put": [source], "Get": [result], "Accumulate": [source], "Get_accumulate": [source, result]}
    buffers |= {f"R{name.lower()}": arguments for name, arguments in buffers.items()}
    buffers |= {"Fetch_and_op": [source, result], "Compare_and_swap": [source, compare, result]}
    for name, arguments in buffers.items():
        with fails_with(error_class, message):
            getattr(win, name)(*arguments, rank, displacement)
    assert result[0] == -1


def test_a_rank_outside_the_group_is_refused(w):
    for rank in (w.size, -77):
        with fails_with(MPI.ERR_RANK, str(rank)):
            w.win.Lock(rank)
        with w.epoch():
            assert_every_operation_fails(w.win, rank, 0, MPI.ERR_RANK, str(rank))
            for flush in (w.win.Flush, w.win.Flush_local):
                with fails_with(MPI.ERR_RANK, str(rank)):
                    flush(rank)


def test_an_access_outside_the_targets_memory_is_refused(w):
    forward, backward = MPI.LONG.Create_vector(2, 1, LENGTH).Commit(), MPI.LONG.Create_vector(2, 1, -1).Commit()
    pair, start = np.array([7, 7]), w.at(w.right)
    with w.epoch():
        for offset in w.scaled([8 * LENGTH, 8 * LENGTH - 7, -8, 1 << 32, 1 << 62], [8 * LENGTH - 7]):
            assert_every_operation_fails(w.win, w.right, start + offset, MPI.ERR_RMA_RANGE, f"rank {w.right}")
        for target in ((start + 8 * LENGTH - 8, 2, MPI.LONG), (start, 1, forward), (start, 1, backward)):
            for call in (w.win.Put, w.win.Get, w.win.Accumulate):
                with fails_with(MPI.ERR_RMA_RANGE):
                    call(pair, w.right, target)
    assert_array_equal(pair, 7)
    forward.Free()
    backward.Free()


def test_counts_and_displacements_do_not_wrap_around():
    local, count = np.zeros(8, "i8"), (1 << 32) + 1
    w = describe(Win.Create(local, 8, comm=WORLD), local)
    source = np.ones(1, "i8")
    with w.epoch():
        assert_every_operation_fails(w.win, w.right, 1 << 61, MPI.ERR_RMA_RANGE)
        with fails_with(MPI.ERR_RMA_RANGE):
            w.win.Put([MPI.buffer.fromaddress(source.ctypes.data, count), count, MPI.BYTE], w.right)
    assert_array_equal(w.settled(), 0)
    w.win.Free()


def test_a_range_error_says_what_was_asked_and_what_was_allowed():
    with expose("allocate", np.zeros(4096, "u1")) as w, w.epoch():
        message = rf"Put from rank {w.rank}: bytes 4096\.\.4104 .* rank {w.right}'s window of 4096 bytes"
        with fails_with(MPI.ERR_RMA_RANGE, message):
            w.win.Put(np.ones(1), w.right, 4096)


def test_an_operation_outside_an_epoch_is_refused(w):
    assert_every_operation_fails(w.win, w.right, w.at(w.right), MPI.ERR_RMA_SYNC, "epoch")
    for kind in EPOCHS:
        with w.epoch(kind):
            pass
        assert_every_operation_fails(w.win, w.right, w.at(w.right), MPI.ERR_RMA_SYNC, "epoch")


@pytest.mark.skipif(WORLD.size < 2, reason="needs two ranks")
def test_an_epoch_covers_only_its_own_targets(w):
    with locked(w.win, w.rank):
        assert_every_operation_fails(w.win, w.right, w.at(w.right), MPI.ERR_RMA_SYNC)
        for call in (w.win.Flush, w.win.Unlock):
            with fails_with(MPI.ERR_RMA_SYNC):
                call(w.right)
    with group_of(WORLD, [w.rank]) as itself:
        w.win.Post(itself)
        w.win.Start(itself)
        assert_every_operation_fails(w.win, w.right, w.at(w.right), MPI.ERR_RMA_SYNC)
        w.win.Complete()
        w.win.Wait()


def test_an_epoch_that_is_not_open_cannot_be_flushed_or_closed(w):
    for name in ("Unlock", "Flush", "Flush_local"):
        with fails_with(MPI.ERR_RMA_SYNC, name):
            getattr(w.win, name)(w.right)
    for name in ("Unlock_all", "Flush_all", "Flush_local_all", "Complete", "Wait", "Test"):
        with fails_with(MPI.ERR_RMA_SYNC, name):
            getattr(w.win, name)()


def test_access_epochs_do_not_nest(w):
    win = w.win
    openers = [lambda: win.Lock(w.right), lambda: win.Lock(w.right, MPI.LOCK_SHARED), win.Lock_all, win.Fence]
    openers.append(lambda: win.Start(MPI.GROUP_EMPTY))
    mismatched = {
        "lock": win.Unlock_all,
        "lock_all": lambda: win.Unlock(w.right),
        "pscw": lambda: win.Post(MPI.GROUP_EMPTY),
    }
    for kind, mismatch in mismatched.items():
        with w.epoch(kind):
            for call in (*openers, mismatch):
                with fails_with(MPI.ERR_RMA_SYNC):
                    call()


def test_free_raises_on_all_ranks_while_one_has_an_epoch_open(w):
    win = w.win
    epochs = [(win.Lock_all, win.Unlock_all), (lambda: win.Lock(0), lambda: win.Unlock(0))]
    epochs += [(lambda: win.Post(MPI.GROUP_EMPTY), win.Wait), (lambda: win.Start(MPI.GROUP_EMPTY), win.Complete)]
    for begin, end in epochs:
        if w.rank == 0:
            begin()
        with fails_with(MPI.ERR_RMA_SYNC):
            win.Free()
        if w.rank == 0:
            end()


def test_free_is_refused_while_operations_await_their_fence(w):
    w.win.Fence()
    w.win.Get(np.zeros(1, "i8"), w.right, w.at(w.right))
    with fails_with(MPI.ERR_RMA_SYNC):
        w.win.Free()
    w.win.Fence(MPI.MODE_NOSUCCEED)


def test_unknown_lock_types_and_assertions_are_refused(w):
    with fails_with(MPI.ERR_LOCKTYPE, "12345"):
        w.win.Lock(w.right, 12345)
    calls = [(w.win.Lock, w.right, MPI.LOCK_SHARED), (w.win.Lock_all,), (w.win.Fence,)]
    for call, *arguments in (*calls, (w.win.Post, MPI.GROUP_EMPTY), (w.win.Start, MPI.GROUP_EMPTY)):
        with fails_with(MPI.ERR_ASSERT):
            call(*arguments, 1 << 28)


def test_unequal_signatures_are_refused(w):
    source, result, start = np.ones(4, "i"), np.full(4, -1, "i"), w.at(w.right)
    mixed = MPI.Datatype.Create_struct([1, 1], [0, 4], [MPI.INT, MPI.FLOAT]).Commit()
    mistakes = [
        (w.win.Put, source, w.right, (start, 3, MPI.INT)),
        (w.win.Put, source, w.right, (start, 4, MPI.FLOAT)),
        (w.win.Put, source, w.right, (start, 4, MPI.DATATYPE_NULL)),
        (w.win.Get, result, w.right, (start, 5, MPI.INT)),
        (w.win.Get, result, w.right, (start, 2, MPI.DOUBLE)),
        (w.win.Accumulate, source, w.right, (start, 3, MPI.INT)),
        (w.win.Accumulate, source, w.right, (start, 4, MPI.FLOAT)),
        (w.win.Accumulate, [source, 2, mixed], w.right, (start, 2, mixed)),
        (w.win.Get_accumulate, source, result[:3], w.right, start),
        (w.win.Get_accumulate, source, result.view("f"), w.right, start),
    ]
    with w.epoch():
        for call, *arguments in mistakes:
            with fails_with(MPI.ERR_TYPE):
                call(*arguments)
    assert_array_equal(result, -1)
    mixed.Free()
