"""What people do with the arrays of PyTorch, CuPy, JAX and Numba, on arrays that behave as theirs do."""

import ctypes
import time

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.gpu import (
    ALLOCATORS,
    ROUTE,
    CupyArray,
    JaxArray,
    NumbaArray,
    Stream,
    Tensor,
    needs_agent,
    on_device,
    stand_in,
)
from support.windows import WORLD, expose, fails_with, group_of, hints_of, locked

from osc_rdma import Win, direct

RANK, RIGHT, LEFT = WORLD.rank, (WORLD.rank + 1) % WORLD.size, (WORLD.rank - 1) % WORLD.size
PINNED, MAPPINGS = 1 << 3, 1 << 5 | 1 << 6  # the stand-in's kinds of block


def exchange(memory, source, fetched):
    """Each rank puts its `source` into the next, and gets it back. Return the statistics."""
    with on_device("create", memory) as w:
        with w.epoch():
            w.win.Put(source, RIGHT)
            w.win.Flush(RIGHT)
            w.win.Get(fetched, RIGHT)
        assert_array_equal(w.settled(), np.arange(memory.size) + LEFT)
        assert_array_equal(fetched.get(), source.get())
        return w.win.stats()


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_tensors_of_each_allocator_are_copied_on_the_device(allocator):
    is_exportable = allocator in ("default", "expandable")
    if not is_exportable:
        needs_agent()
    kind, size = CupyArray if allocator == "managed" else Tensor, 650_000
    memory = kind(np.zeros(size + 9000, int), allocator)[9000:]
    stats = exchange(memory, kind(np.arange(size) + RANK, allocator), kind(np.zeros(size, int), allocator))
    is_mapped = WORLD.size == 1 or (is_exportable and ROUTE != "served")
    assert stats["cuda" if is_mapped else "staged"]["bytes"] == 2 * memory.nbytes
    assert ("staged" in stats) != is_mapped
    through_host = sum(row["bytes"] for name, row in stats.items() if name not in ("cuda", "staged"))
    assert through_host == 2 * memory.nbytes if ROUTE == "served" and WORLD.size > 1 else through_host < 1000


@pytest.mark.parametrize(("kind", "source"), [(CupyArray, JaxArray), (NumbaArray, NumbaArray)], ids=["jax", "numba"])
def test_arrays_of_other_libraries_are_exchanged(kind, source):
    exchange(kind(np.zeros(1000)), source(np.arange(1000.0) + RANK), kind(np.zeros(1000)))


def test_arrays_that_must_not_change_are_sources_only():
    parameter, constant = Tensor(np.full(4, 2.0)), JaxArray(np.full(4, 3.0))
    parameter.requires_grad = True
    with on_device("create", Tensor(np.zeros(4))) as w:
        with w.epoch():
            w.win.Accumulate(parameter, RIGHT)
            w.win.Get_accumulate(constant, old := np.zeros(4), RIGHT)
            for array, cause in ((parameter, "require gradient"), (constant, "read-only")):
                with pytest.raises(BufferError, match=cause):
                    w.win.Get(array, RIGHT)
        assert_array_equal([old, w.settled()], [[2] * 4, [5] * 4])


@pytest.mark.parametrize("dtype", ["f4", "f8", "i8", "u1", "f2", "bfloat16", "c8", "c16"])
def test_all_ranks_accumulate_tensors(dtype):
    def tensor(value):
        if dtype != "bfloat16":
            return Tensor(np.full(1001, value, dtype))
        made = Tensor((np.full(1001, value, "f4").view("u4") >> 16).astype("u2"))
        made.is_bfloat16 = True
        return made

    with on_device("create", memory := tensor(0)) as w, w.epoch("fence"):
        for _ in range(10):
            w.win.Accumulate(tensor(3), 0)
    assert_array_equal(memory.get(), tensor(0 if RANK else 30 * WORLD.size).get())


@pytest.mark.parametrize("size", [10, 10_000], ids=["listed", "launched"])
@pytest.mark.parametrize("kind", [Tensor, CupyArray, JaxArray])
def test_a_source_is_read_after_the_kernels_of_its_side_stream(kind, size):
    source = kind(np.zeros(size))
    with on_device("create", memory := Tensor(np.zeros(size))) as w:
        stream = Stream()
        with w.epoch("fence"), stream:
            source.fill_slowly(5)
            w.win.Put(source, RIGHT)
            if kind is CupyArray:  # PyTorch's streams last for ever
                del stream
        assert_array_equal(memory.get(), 5)


@pytest.mark.parametrize("handle", [None, 0], ids=["a side stream", "the default stream, as 0"])
def test_a_source_is_read_after_the_stream_that_its_interface_names(handle):
    source = NumbaArray(np.zeros(10))
    with expose("allocate", np.zeros(10)) as w:
        with Stream(handle) as source.stream:
            source.fill_slowly(5)
        with w.epoch():
            w.win.Put(source, RIGHT)
        assert_array_equal(w.settled(), 5)


@pytest.mark.parametrize("call", ["Fence", "Post", "Unlock", "Unlock_all", "Sync", "Create", "Attach"])
@pytest.mark.parametrize("allocator", ["default", "pinned"])
def test_publishing_waits_for_a_kernel_that_writes_the_window(allocator, call):
    memory, out = Tensor(np.zeros(100), allocator), np.zeros(100)
    with Stream():
        if call in ("Create", "Attach"):
            memory.fill_slowly(9)
        with on_device("dynamic" if call in ("Attach", "Sync") else "create", memory) as w:
            if call == "Unlock":
                w.win.Lock(RANK)
            elif call == "Unlock_all":
                w.win.Lock_all()
            if call not in ("Create", "Attach"):
                memory.fill_slowly(9)
                with group_of(WORLD, []) as nobody:
                    arguments = {"Fence": [MPI.MODE_NOSUCCEED], "Post": [nobody], "Unlock": [RANK]}
                    getattr(w.win, call)(*arguments.get(call, []))
            if call == "Post":
                w.win.Wait()
            WORLD.Barrier()
            with locked(w.win, RIGHT, MPI.LOCK_SHARED):
                w.win.Get(out, RIGHT, w.at(RIGHT))
    assert_array_equal(out, 9)


@pytest.mark.unchecked("the checker completes transfers early")
@pytest.mark.parametrize("window", ["device", "host"])
def test_no_operation_blocks_the_host_behind_a_kernel(window):
    source, fives, results = Tensor(np.zeros(300_000)), Tensor(np.full(300_000, 5.0)), Tensor(np.zeros(4))
    with (
        on_device("create", Tensor(np.zeros(300_004)))
        if window == "device"
        else expose("allocate", np.zeros(300_004)) as w
    ):
        with w.epoch(), Stream() as stream:
            w.win.Rput(source, RIGHT).Wait()  # a first access may wait for all streams
            w.win.Flush(RIGHT)
            with stream.held():
                source.copy_from(fives)
                w.win.Put(source, RIGHT, 32)
                w.win.Put(source[:1], RIGHT)
                w.win.Accumulate(source[:1], RIGHT, 8)
                w.win.Fetch_and_op(source[:1], results[:1], RIGHT, 8)
                request = w.win.Rput(source[:2], RIGHT, 16)
                assert not request.Test()
            request.Wait()
        assert_array_equal(w.settled(), np.r_[5, 10, [5] * 300_002])
        assert_array_equal(results.get(), [5, 0, 0, 0])


@pytest.mark.parametrize("kind", [Tensor, CupyArray, NumbaArray])
def test_a_pinned_source_that_is_still_being_filled_is_waited_for(kind):
    pinned = kind(np.zeros(1000), "pinned")
    with expose("create", np.zeros(1000)) as w:
        with w.epoch("fence"), Stream() as pinned.stream:
            pinned.fill_slowly(5)
            w.win.Put(pinned, RIGHT)
        assert_array_equal(w.settled(), 5)


@pytest.mark.skipif(WORLD.size < 2, reason="it takes a target and an origin")
@pytest.mark.parametrize("allocator", ["default", "expandable", "async"])
def test_a_first_access_needs_nothing_of_a_target_that_holds_the_gil(allocator):
    needs_agent()
    with (
        on_device("create", memory := Tensor(np.zeros(1000), allocator)) as w,
        expose("shared", np.zeros(1, "i4")) as flag,
    ):
        word = flag.win.Shared_query(1)[0].address
        if RANK == 1:  # a lock of the C library's that is held, and that rank 0 will release
            ctypes.PyDLL(None).pthread_spin_init(ctypes.c_void_p(word), 1)
            ctypes.PyDLL(None).pthread_spin_lock(ctypes.c_void_p(word))
        WORLD.Barrier()
        if RANK == 1:
            ctypes.PyDLL(None).pthread_spin_lock(ctypes.c_void_p(word))
            assert_array_equal(memory.get(), 1)
        elif RANK == 0:
            time.sleep(0.01)
            with locked(w.win, 1):
                w.win.Accumulate(Tensor(np.ones(1000)), 1)
            ctypes.PyDLL(None).pthread_spin_unlock(ctypes.c_void_p(word))


@pytest.mark.parametrize("allocator", ["default", "async"])
def test_memory_is_attached_again_after_it_has_been_freed(allocator):
    """The stand-in aborts if memory is freed while a neighbour has it open."""
    if allocator == "async":
        needs_agent()
    win, before = Win.Create_dynamic(comm=WORLD), stand_in("blocks", ~PINNED)
    for turn in range(1, 5):
        win.Attach(memory := Tensor(np.zeros(777), allocator))
        places = WORLD.allgather(memory.address)
        win.Fence()
        win.Put(Tensor(np.full(777, float(turn))), RIGHT, places[RIGHT])
        win.Fence(MPI.MODE_NOSUCCEED)
        assert_array_equal(memory.get(), turn)
        win.Detach(memory)
        del memory
    WORLD.Barrier()
    with locked(win, RIGHT), fails_with(MPI.ERR_RMA_RANGE):
        win.Put(np.ones(1), RIGHT, places[RIGHT])
    win.Fence()
    win.Fence()
    assert stand_in("blocks", ~PINNED) <= before
    win.Free()


@pytest.mark.parametrize("allocator", ["default", "expandable", "async"])
def test_a_freed_window_leaves_no_mapping(allocator):
    if allocator == "async":
        needs_agent()
    memory = Tensor(np.zeros(140_000), allocator)
    before = stand_in("blocks", MAPPINGS)
    with on_device("create", memory) as w, w.epoch():
        w.win.Put(Tensor(np.ones(10_000)), RIGHT)
    assert stand_in("blocks", MAPPINGS) == before


def test_the_hints_name_the_kind_of_memory():
    for allocator, kind in (("default", "cuda:device"), ("managed", "cuda:managed")):
        with on_device("create", CupyArray(np.zeros(8), allocator)) as w:
            assert hints_of(w.win)["mpi_memory_alloc_kinds"] == f"mpi,system,{kind}"


def test_device_memory_is_never_offered_to_the_processor():
    with on_device("create", array := Tensor(np.zeros(8))) as w:
        assert [len(w.win.Shared_query(rank)[0]) for rank in range(WORLD.size)] == [0] * WORLD.size
        with pytest.raises(BufferError, match="device"):
            memoryview(w.win)
    with direct.Context() as context, context.expose(np.zeros(8)) as exposure:
        for method, *arguments in ((context.expose,), (context.put, exposure.descriptor)):
            with pytest.raises(TypeError, match="host memory"):
                method(*arguments, array)
