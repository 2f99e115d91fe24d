"""Device memory as origin, result and window, by whatever route there is."""

import contextlib

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.gpu import DeviceArray, DLPackArray, call
from support.windows import FLAVORS, WORLD, expose, fails_with, locked

from osc_rdma import Win, direct

RIGHT, LEFT = (WORLD.rank + 1) % WORLD.size, (WORLD.rank - 1) % WORLD.size
KINDS = {"host": np.array, "interface": DeviceArray, "dlpack": DLPackArray}


def values_of(array):
    return array if isinstance(array, np.ndarray) else array.get()


@contextlib.contextmanager
def device_window(flavor, memory):
    """Yield the window and each rank's first displacement, in bytes."""
    win = Win.Create(memory, comm=WORLD) if flavor == "create" else Win.Create_dynamic(comm=WORLD)
    if flavor == "dynamic":
        win.Attach(memory)
    yield win, WORLD.allgather(memory.address if flavor == "dynamic" else 0)
    WORLD.Barrier()
    if flavor == "dynamic":
        win.Detach(memory)
    win.Free()


@pytest.mark.parametrize("kind", ["interface", "dlpack"])
@pytest.mark.parametrize("flavor", [flavor for flavor in FLAVORS if flavor != "shared"])
def test_device_buffers_meet_host_windows(flavor, kind):
    make = KINDS[kind]
    with expose(flavor, np.zeros(20_000)) as w:
        sent, fetched, old = make(np.arange(20_000.0) + w.rank), make(np.zeros(20_000)), make(np.zeros(20_000))
        with w.epoch():
            w.win.Put(sent, w.right, w.at(w.right))
            w.win.Flush(w.right)
            w.win.Get_accumulate(sent, old, w.right, w.at(w.right))
            w.win.Flush(w.right)
            w.win.Get(fetched, w.right, w.at(w.right))
        assert_array_equal([old.get() * 2, fetched.get()], [sent.get() * 2] * 2)
        assert_array_equal(w.settled(), 2 * (np.arange(20_000) + w.left))


@pytest.mark.parametrize("managed", [False, True], ids=["exportable", "managed"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("flavor", ["create", "dynamic"])
def test_a_window_on_part_of_an_allocation_is_written_and_read(flavor, kind, managed):
    pool = DeviceArray(np.full(700_000, -1), managed=managed)
    sent, fetched = KINDS[kind](np.arange(600_000) + WORLD.rank), KINDS[kind](np.zeros(600_000, int))
    with device_window(flavor, pool.part(1000, 601_002)) as (win, starts):
        win.Fence()
        win.Put(sent, RIGHT, starts[RIGHT] + 8)
        win.Fence()
        assert_array_equal(pool.get(), np.r_[[-1] * 1001, np.arange(600_000) + LEFT, [-1] * 98_999])
        win.Get(fetched, RIGHT, starts[RIGHT] + 8)
        win.Fence()
        assert_array_equal(values_of(fetched), values_of(sent))


@pytest.mark.parametrize("stride", [2, 3, -2])
@pytest.mark.parametrize("kind", ["host", "interface"])
@pytest.mark.parametrize("flavor", ["create", "dynamic"])
def test_strided_transfers_leave_the_holes_alone(flavor, kind, stride):
    memory, spread, every_other = (
        DeviceArray(np.zeros(100, int)),
        *(MPI.LONG.Create_vector(9, 1, s) for s in (stride, 2)),
    )
    sent, fetched, expected = KINDS[kind](np.arange(1, 19)), KINDS[kind](np.full(18, -1)), np.zeros(100, int)
    with device_window(flavor, memory) as (win, starts), locked(win, RIGHT):
        target = starts[RIGHT] + 8 * 50, 1, spread.Commit()
        win.Put([sent, 1, every_other.Commit()], RIGHT, target)
        win.Flush(RIGHT)
        win.Accumulate([sent, 1, every_other], RIGHT, target)
        win.Get([fetched, 1, every_other], RIGHT, target)
    expected[50 + stride * np.arange(9)] = 2 * np.arange(1, 19, 2)
    assert_array_equal(memory.get(), expected)
    assert_array_equal(values_of(fetched), np.where(np.arange(18) % 2, -1, 2 * np.arange(1, 19)))
    spread.Free()
    every_other.Free()


@pytest.mark.parametrize("kind", ["host", "interface"])
@pytest.mark.parametrize("flavor", ["create", "dynamic"])
def test_atomics_on_device_memory_are_atomic(flavor, kind):
    memory, tickets = DeviceArray(np.zeros(2, int)), []
    one, zero, mine, old = (KINDS[kind](np.array([value])) for value in (1, 0, WORLD.rank + 1, -1))
    with device_window(flavor, memory) as (win, starts):
        win.Lock_all()
        for _ in range(15):
            win.Fetch_and_op(one, old, 0, starts[0])
            win.Flush(0)
            tickets.append(values_of(old)[0])
        win.Compare_and_swap(mine, zero, old, 0, starts[0] + 8)
        win.Unlock_all()
    assert sorted(WORLD.allreduce(tickets)) == list(range(15 * WORLD.size))
    winner = WORLD.allgather(values_of(old)[0]).index(0)
    assert WORLD.bcast(memory.get().tolist()) == [15 * WORLD.size, winner + 1]


@pytest.mark.parametrize("kind", ["interface", "dlpack"])
def test_the_producers_stream_is_waited_for(kind):
    with expose("allocate", np.zeros(1000)) as w:
        with w.epoch():
            w.win.Put(KINDS[kind](np.zeros(1000)).produce(np.arange(1000.0)), w.right)
        assert_array_equal(w.settled(), np.arange(1000))


@pytest.mark.parametrize("memory", ["mapped", "pageable"])
def test_the_producers_stream_is_waited_for_on_host_memory_too(memory):
    zeros, pageable = np.zeros(1000), np.zeros(1000)
    mapped = int(call("cuMemHostAlloc", zeros.nbytes, 2))
    array = DeviceArray(zeros, mapped if memory == "mapped" else pageable.ctypes.data)
    with expose("allocate", zeros) as w:
        with w.epoch():
            w.win.Put(array.produce(np.arange(1000.0)), w.right)
        assert_array_equal(w.settled(), np.arange(1000))
    call("cuMemFreeHost", mapped)


@pytest.mark.parametrize("flavor", ["create", "dynamic"])
def test_device_ranges_are_checked(flavor):
    pool = DeviceArray(np.zeros(8))
    with device_window(flavor, pool.part(0, 4)) as (win, starts), locked(win, RIGHT), fails_with(MPI.ERR_RMA_RANGE):
        win.Put(DeviceArray(np.ones(4)), RIGHT, starts[RIGHT] + 8)
    assert_array_equal(pool.get(), 0)


def test_device_memory_is_never_offered_to_the_processor():
    with device_window("create", DeviceArray(np.zeros(8))) as (win, _):
        assert [len(win.Shared_query(rank)[0]) for rank in range(WORLD.size)] == [0] * WORLD.size
        with pytest.raises(BufferError, match="device"):
            memoryview(win)


@pytest.mark.parametrize("kind", ["interface", "dlpack"])
def test_direct_refuses_device_memory(kind):
    array = KINDS[kind](np.zeros(4))
    with direct.Context() as context, context.expose(np.zeros(4)) as exposure:
        for method, *arguments in ((context.expose,), (context.put, exposure.descriptor)):
            with pytest.raises(TypeError, match="host memory"):
                method(*arguments, array)
