"""Notifications in stream order, the number of driver calls, and failures of the driver."""

import contextlib
import re
import sys
import time

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.gpu import ROUTE, CupyArray, NumbaArray, Stream, Tensor, call, needs_agent, on_device, stand_in, use_device
from support.nests import random_nest
from support.windows import WORLD, expose, fails_with, locked

from osc_rdma import Win

RANK, RIGHT, LEFT = WORLD.rank, (WORLD.rank + 1) % WORLD.size, (WORLD.rank - 1) % WORLD.size
OUT_OF_MEMORY, ILLEGAL_ADDRESS, LAUNCH_OUT_OF_RESOURCES = 2, 700, 701

mapped = pytest.mark.skipif(ROUTE != "mapped", reason="some transfers go through the target's agent")
unchecked = pytest.mark.unchecked("the checker makes calls of its own, and completes transfers early")


@unchecked
def test_a_pipeline_of_kernels_needs_no_host_synchronisation():
    """Each rank passes on what it has received. Where all is mapped, none of it runs before all is enqueued."""
    turns, memory = 3 * WORLD.size, Tensor(np.zeros(300 * WORLD.size))
    carried = Tensor(np.arange(100.0) + RANK)
    with on_device("create", memory) as w:
        w.win.Set_num_notify(1)
        with w.epoch(), Stream() as stream:
            w.win.Rput(carried, RIGHT).Wait()  # a first access may wait for all streams
            with stream.held() if ROUTE == "mapped" else contextlib.nullcontext():
                for turn in range(turns):
                    w.win.Put_notify(carried, RIGHT, 800 * turn)
                    w.win.Wait_notify(0, turn + 1, stream=stream)
                    carried.copy_from(memory[100 * turn : 100 * turn + 100])
            assert_array_equal(carried.get(), np.arange(100) + RANK)
            assert_array_equal(memory.get()[::100], (LEFT - np.arange(turns)) % WORLD.size)
            assert w.win.Reset_notify_value(0) == turns


@pytest.mark.parametrize("window", ["device", "host"])
def test_a_notification_follows_its_data(window):
    source = Tensor(np.zeros(5000))
    with on_device("create", Tensor(np.zeros(5000))) if window == "device" else expose("create", np.zeros(5000)) as w:
        w.win.Set_num_notify(1)
        with w.epoch():
            with Stream() as _stream:
                source.fill_slowly(5)
                w.win.Put_notify(source, RIGHT)
            assert w.win.Wait_notify() == 1
            assert_array_equal(np.asarray(w.local), 5)


@pytest.mark.parametrize("kind", [Tensor, CupyArray])
def test_an_empty_notification_follows_the_kernels_of_its_stream(kind):
    """As when a consumer hands a buffer back."""
    out = np.zeros(10)
    with on_device("create", memory := kind(np.zeros(10))) as w:
        w.win.Set_num_notify(1)
        with w.epoch(), Stream() as _stream:
            memory.fill_slowly(5)
            w.win.Put_notify(memory[:0], LEFT)
            w.win.Wait_notify()
            w.win.Get(out, RIGHT)
    assert_array_equal(out, 5)


@pytest.mark.skipif(WORLD.size < 2, reason="it takes a target and an origin")
def test_the_host_waits_for_an_origin_that_must_go_through_the_agent():
    """Here that is one with no GPU. A stream that waited could keep the agent out of the driver."""
    needs_agent()
    if RANK:
        call("cuCtxPopCurrent")
    win = Win.Create(memory := None if RANK else Tensor(np.zeros(4)), comm=WORLD)
    win.Set_num_notify(1)
    win.Lock_all()
    if RANK:
        time.sleep(0.02)
        win.Put_notify(np.ones(4), 0)
        use_device(RANK)
    else:
        assert win.Wait_notify(0, WORLD.size - 1, stream=0) == WORLD.size - 1
        assert_array_equal(memory.get(), 1)
    win.Unlock_all()
    win.Free()


def test_counters_are_reset_only_after_the_streams_have_seen_them():
    with expose("allocate", np.zeros(1)) as w:
        w.win.Set_num_notify(1)
        with w.epoch(), Stream() as stream:
            stream.sleep()
            if ROUTE != "mapped without agent":
                assert w.win.Wait_notify(stream=stream.ptr) == 0
            WORLD.Barrier()
            w.win.Put_notify(np.ones(1), RIGHT)
            w.win.Wait_notify()
            assert w.win.Reset_notify_value() == 1
            stream.synchronize()
        for wrong, error in (("default", TypeError), (1.0, TypeError), (-1, ValueError)):
            with pytest.raises(error, match="CUDA stream"):
                w.win.Wait_notify(stream=wrong)


def fewest(counter, step, before=lambda: None):
    """A wait that is held up for long asks the driver for errors, so take the best of several."""
    counts = []
    for _ in range(4):
        before()
        start = stand_in(counter)
        step()
        counts.append(stand_in(counter) - start)
    return min(counts)


@mapped
@unchecked
@pytest.mark.parametrize("kind", [Tensor, CupyArray, NumbaArray])
def test_a_small_put_and_a_flush_make_at_most_two_driver_calls_each(kind):
    def many():
        for place in range(200):
            w.win.Put(source, RIGHT, 16 * place)

    source = kind(np.ones(2))
    with on_device("create", kind(np.zeros(400))) as w:
        with w.epoch():
            assert fewest("calls", lambda: w.win.Put(source, RIGHT), before=w.win.Flush_all) <= 2
            assert fewest("calls", lambda: w.win.Flush(RIGHT), before=lambda: w.win.Put(source, RIGHT)) <= 2
            assert fewest("calls", lambda: w.win.Flush(RIGHT), before=many) <= 2
            assert fewest("launches", lambda: (many(), w.win.Flush(RIGHT))) == 1
        assert_array_equal(w.settled(), 1)


@mapped
@unchecked
@pytest.mark.parametrize("seed", range(3))
def test_any_datatype_takes_one_launch(seed):
    nest = random_nest(np.random.default_rng(seed), MPI.FLOAT, 4, 5000)
    datatype, source = nest.datatype.Commit(), Tensor(np.ones(nest.extent, "f4"))
    with on_device("create", Tensor(np.zeros(nest.extent, "f4"))) as w, w.epoch():
        for operation in (w.win.Put, w.win.Get, w.win.Accumulate):
            start = stand_in("launches")
            operation([source, 1, datatype], RIGHT, (0, 1, datatype))
            w.win.Flush(RIGHT)
            assert stand_in("launches") == start + 1
    datatype.Free()


@mapped
@unchecked
def test_a_warm_operation_runs_none_of_our_python():
    def operations():
        for operation in (w.win.Put, w.win.Get, w.win.Accumulate):
            operation(source, RIGHT)
            w.win.Flush(RIGHT)

    source, files = Tensor(np.ones(2)), set()
    with on_device("create", Tensor(np.zeros(2))) as w, w.epoch():
        operations()
        sys.setprofile(lambda frame, *_: files.add((frame.f_code.co_filename, frame.f_code.co_name)))
        operations()
        sys.setprofile(None)
    ours = re.compile("/osc_rdma/(_window|_core|_memory|_transports/cuda)/")  # a wait that lasts runs that of others
    assert [(file, name) for file, name in files if ours.search(file)] == []


@contextlib.contextmanager
def refusing(name, status):
    stand_in("refuse", name.encode(), status)
    yield
    stand_in("refuse", None, 0)


@mapped
@pytest.mark.parametrize("size", [2, 5000], ids=["at the unlock", "at the call"])
def test_a_launch_that_fails_is_named_and_leaves_no_lock(size):
    source = Tensor(np.ones(size))
    with on_device("create", Tensor(np.zeros(size))) as w:
        with refusing("cuLaunchKernel", LAUNCH_OUT_OF_RESOURCES), fails_with(MPI.ERR_OTHER, "LAUNCH_OUT_OF_RESOURCES"):
            w.win.Lock(0)
            try:
                w.win.Put(source, 0)
            finally:
                w.win.Unlock(0)
        WORLD.Barrier()
        with locked(w.win, 0):
            w.win.Accumulate(source, 0)
        assert WORLD.bcast(w.settled()[0]) == WORLD.size


@mapped
def test_a_lack_of_memory_is_named():
    with on_device("create", Tensor(np.zeros(1 << 23, "i2"))) as w, locked(w.win, RIGHT):
        every_other = MPI.SHORT.Create_resized(0, 4).Commit()
        with refusing("cuMemHostAlloc", OUT_OF_MEMORY), fails_with(MPI.ERR_NO_MEM, "cuMemHostAlloc.*OUT_OF_MEMORY"):
            w.win.Put(np.ones(1 << 22, "i2"), RIGHT, (0, 1 << 22, every_other))
            w.win.Flush(RIGHT)
        every_other.Free()


@mapped
def test_a_device_with_no_room_for_a_bounce_buffer_is_served_through_the_host():
    memory, source = Tensor(np.zeros(140_000), "async"), Tensor(np.ones(140_000))
    with refusing("cuMemCreate", OUT_OF_MEMORY), on_device("create", memory) as w, w.epoch("fence"):
        w.win.Put(source, RIGHT)
    assert_array_equal(memory.get(), 1)


def test_a_creation_that_fails_on_one_rank_fails_on_all():
    memory = Tensor(np.zeros(4))
    with refusing("cuStreamQuery", 0 if RANK else OUT_OF_MEMORY), fails_with(MPI.ERR_NO_MEM, "OUT_OF_MEMORY"):
        Win.Create(memory, comm=WORLD)


def test_a_fault_on_the_device_fails_the_fence_on_all_ranks_and_leaves_no_lock():
    with on_device("create", Tensor(np.zeros(4))) as w:
        w.win.Lock(RIGHT)
        stand_in("fail", 0 if RANK else ILLEGAL_ADDRESS)
        with contextlib.nullcontext() if RANK else fails_with(MPI.ERR_OTHER, "ILLEGAL_ADDRESS"):
            w.win.Unlock(RIGHT)
        with fails_with(MPI.ERR_RMA_SYNC, "rank 0") if RANK else fails_with(MPI.ERR_OTHER, "ILLEGAL_ADDRESS"):
            w.win.Fence()
        stand_in("fail", 0)
        with locked(w.win, 1 % WORLD.size):
            pass
