"""Windows of any size and unit, on any intracommunicator; a creation that fails does so on all ranks."""

import contextlib
import sys

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.windows import WORLD, describe, expose, fails_with, host_comm, locked

from osc_rdma import Win
from osc_rdma._team.team import Team


@pytest.mark.parametrize("allocated", [True, False])
def test_displacements_count_in_the_targets_unit(allocated):
    units = [3 * rank + 1 for rank in range(WORLD.size)]
    unit = units[WORLD.rank]
    win = Win.Allocate(5 * unit, unit, comm=WORLD) if allocated else Win.Create(bytearray(5 * unit), unit, comm=WORLD)
    w = describe(win, np.frombuffer(win.tomemory(), "u1"))
    w.local[:] = 0
    source = np.full(units[w.right], 9, "u1")
    with w.epoch("fence"):
        win.Put(source, w.right, 4)
    assert_array_equal(w.settled(), [0] * 4 * unit + [9] * unit)
    win.Free()


def test_some_ranks_may_expose_nothing(any_flavor):
    comm = host_comm() if any_flavor == "shared" else WORLD
    last = comm.size - 1
    with expose(any_flavor, np.zeros(int(comm.rank == last), "i8"), comm) as w:
        one, nothing = np.ones(1, "i8"), np.empty(0, "i8")
        with w.epoch():
            w.win.Accumulate(one, last, w.at(last))
            for call in (w.win.Put, w.win.Get, w.win.Accumulate):
                call(nothing, 0, w.at(0))
        assert w.settled().tolist() == ([w.size] if w.rank == last else [])


@pytest.mark.parametrize("memory", [None, MPI.BOTTOM, bytearray()], ids=["none", "bottom", "empty"])
def test_all_ranks_may_expose_nothing(memory):
    win = Win.Create(memory, comm=WORLD)
    win.Fence()
    assert win.Get_attr(MPI.WIN_SIZE) == len(win.tomemory()) == 0
    win.Free()


def test_the_default_communicator_is_comm_self():
    for win in (Win.Allocate(8), Win.Allocate_shared(8), Win.Create(bytearray(8)), Win.Create_dynamic()):
        assert (win.group_size, win.group_rank) == (1, 0)
        win.Free()


def test_ranks_are_those_of_the_windows_communicator(flavor):
    half = WORLD.Split(WORLD.rank % 2, -WORLD.rank)
    members, name = half.allgather(WORLD.rank), np.array([WORLD.rank])
    with expose(flavor, np.array([-1]), half) as w:
        with w.epoch("pscw"):
            w.win.Put(name, w.right, w.at(w.right))
        assert_array_equal(w.settled(), members[w.left])
    half.Free()


def test_a_window_outlives_its_communicator():
    comm, local = WORLD.Dup(), np.zeros(1, "i8")
    win = Win.Create(local, 8, comm=comm)
    comm.Free()
    w, one = describe(win, local), np.ones(1, "i8")
    with w.epoch("fence"):
        win.Accumulate(one, w.right)
    assert (win.group_size, local[0]) == (WORLD.size, 1)
    win.Free()


def test_windows_leave_the_programs_messages_alone():
    receive = WORLD.irecv(source=MPI.ANY_SOURCE, tag=MPI.ANY_TAG)
    with expose("create", np.zeros(1)) as w:
        for kind in ("fence", "pscw"):
            with w.epoch(kind):
                pass
    WORLD.send("the program's own", w.right, tag=5)
    assert receive.wait() == "the program's own"
    WORLD.Barrier()


def test_windows_over_the_same_memory_are_independent():
    local, one = np.zeros(1, "i8"), np.ones(1, "i8")
    windows = [describe(Win.Create(local, comm=WORLD), local) for _ in range(2)]
    for total, w in enumerate(windows, start=1):
        with locked(w.win, w.right):
            w.win.Accumulate(one, w.right)
        assert_array_equal(w.settled(), total)
        w.win.Free()


def test_shared_segments_follow_each_other_and_skip_empty_ranks():
    comm = host_comm()
    lengths = [0 if rank % 2 == 0 and comm.size > 1 else rank + 3 for rank in range(comm.size)]
    win = Win.Allocate_shared(4 * lengths[comm.rank], 4, comm=comm)
    segments, units = zip(*map(win.Shared_query, range(comm.size)), strict=True)
    assert [len(segment) for segment in segments] == [4 * length for length in lengths]
    assert set(units) == {4}
    lowest, _ = win.Shared_query(MPI.PROC_NULL)
    first = next(segment for segment in segments if len(segment))
    assert (lowest.address, len(lowest)) == (first.address, len(first))
    win.Fence()
    np.frombuffer(segments[comm.rank], "i")[:] = comm.rank
    win.Fence()
    whole = np.frombuffer(MPI.buffer.fromaddress(lowest.address, 4 * sum(lengths)), "i")
    assert_array_equal(whole, np.repeat(np.arange(comm.size), lengths))
    win.Free()


@pytest.mark.parametrize("flavor", ["allocate", "create", "create-shareable"])
def test_shared_query_gives_a_peers_memory_where_it_is_mapped(flavor):
    with expose(flavor, np.full(4, host_comm().rank + 1), host_comm()) as w:
        memory, unit = w.win.Shared_query(w.right)
        seen = np.frombuffer(memory, "i8").tolist()
        if flavor != "create" and "shm" in w.transports and not w.slow:
            assert (seen, unit) == ([w.right + 1] * 4, 1)
        else:
            assert seen in ([], [w.right + 1] * 4)
        w.comm.Barrier()


@pytest.mark.parametrize(
    ("size", "unit", "error_class"),
    [(-1, 1, MPI.ERR_SIZE), (8, 0, MPI.ERR_DISP), (8, -4, MPI.ERR_DISP), (1 << 60, 1, MPI.ERR_NO_MEM)],
    ids=["negative size", "zero unit", "negative unit", "absurd size"],
)
def test_a_creation_refused_on_one_rank_raises_on_all(size, unit, error_class):
    for allocate, comm in ((Win.Allocate, WORLD), (Win.Allocate_shared, host_comm())):
        with fails_with(error_class):
            allocate(*((size, unit) if comm.rank == comm.size - 1 else (8, 1)), comm=comm)
    with expose("allocate", np.ones(1)) as w:
        assert_array_equal(w.settled(), 1)


def test_memory_refused_on_one_rank_raises_on_all():
    with pytest.raises(BufferError if WORLD.rank == 0 else (BufferError, MPI.Exception)):
        Win.Create(bytes(8) if WORLD.rank == 0 else bytearray(8), comm=WORLD)


def test_a_null_communicator_is_refused():
    with fails_with(MPI.ERR_COMM):
        Win.Allocate(8, comm=MPI.Intracomm(MPI.COMM_NULL))


def test_the_communicators_attributes_are_not_copied():
    copies, comm = [], WORLD.Dup()
    key = MPI.Comm.Create_keyval(copy_fn=lambda comm, key, value: copies.append(value))
    comm.Set_attr(key, "the program's own")
    Win.Allocate(8, comm=comm).Free()
    comm.Free()
    MPI.Comm.Free_keyval(key)
    assert copies == []


def test_what_all_ranks_have_in_common_is_stored_once():
    alike, unlike = Win.Allocate(8, comm=WORLD), Win.Allocate(8 * WORLD.rank, WORLD.rank + 1, comm=WORLD)
    small, large = (sys.getsizeof(win._core.domain.peers) for win in (alike, unlike))
    assert small + 2 * 8 * WORLD.size * (WORLD.size > 1) <= large
    alike.Free()
    unlike.Free()


@pytest.mark.parametrize("start", [1, 8, 24])
def test_memory_may_begin_at_any_address(start):
    whole = np.zeros(64, "u1")
    w = describe(Win.Create(whole[start : start + 8], comm=WORLD), whole)
    with w.epoch():
        w.win.Put(np.ones(8, "u1"), w.right)
    assert_array_equal(np.flatnonzero(w.settled()), range(start, start + 8))
    w.win.Free()


class Mute(MPI.Intracomm):
    """It sends nothing."""

    Iallgather = Iallreduce = Ibarrier = Ibcast = Isend = Irecv = None


@pytest.mark.unchecked("the checker exchanges clocks through MPI")
def test_ranks_of_a_host_that_know_each_other_make_and_free_windows_without_mpi():
    comm = host_comm().Dup()
    makers = [
        lambda comm: Win.Allocate(8, comm=comm),
        lambda comm: Win.Allocate(1 << 24, comm=comm),
        lambda comm: Win.Allocate_shared(8, comm=comm),
        lambda comm: Win.Create(np.zeros(1), comm=comm),
        lambda comm: Win.Create_dynamic(comm=comm),
    ]
    with expose("create", np.zeros(1), comm) as w:
        if w.transports <= {"shm", "cma", "fifo", "tcp", "ofi"}:  # the others have collectives of their own
            for make in makers:
                make(comm).Free()
            team = Team.existing(comm)
            private, team.comm = team.comm, Mute(team.comm)
            for make in makers:
                win = make(Mute(comm))
                assert win.group_size == comm.size
                win.Free()
            team.comm = private
    comm.Free()


def test_a_hundred_windows_may_be_freed_in_any_order_and_a_refusal_concerns_one_alone():
    windows = [Win.Allocate(8, comm=WORLD) for _ in range(100 if WORLD.size <= 2 else 40)]
    for turn, index in enumerate(np.random.default_rng(1).permutation(len(windows))):
        win, culprit = windows[index], turn % WORLD.size
        if turn % 5 == 0:
            with locked(win, culprit) if WORLD.rank == culprit else contextlib.nullcontext():
                with fails_with(MPI.ERR_RMA_SYNC, "epoch"):
                    win.Free()
        win.Free()
    assert not any(windows)
