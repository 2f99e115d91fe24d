"""`osc_rdma.direct`: descriptors, transfers, callbacks and remote memory."""

import pickle
import queue
import threading
import weakref

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.arrays import is_slow
from support.windows import WORLD, fails_with, keep_progressing

import osc_rdma
from osc_rdma import direct

LEFT, RIGHT = (WORLD.rank - 1) % WORLD.size, (WORLD.rank + 1) % WORLD.size


@pytest.fixture
def context():
    with direct.Context(WORLD) as context:
        yield context


@pytest.fixture(params=[np.zeros, osc_rdma.zeros], ids=["ordinary", "shareable"])
def zeros(request):
    return request.param


def of_right(exposure):
    return WORLD.allgather(exposure.descriptor)[RIGHT]


def next_of(events):
    """Wait for a callback without calling the context."""
    while events.empty():
        keep_progressing(0.001)
    return events.get()


@pytest.mark.parametrize("count", [0, 1, 5000, 300_000])
def test_put_and_get_move_bytes_at_an_offset(context, zeros, count):
    memory, result = zeros(count + 2, np.int32), np.empty(count, np.int32)
    with context.expose(memory) as exposure:
        descriptor = of_right(exposure)
        assert (descriptor.rank, descriptor.nbytes) == (RIGHT, memory.nbytes)
        context.put(descriptor, np.arange(count, dtype=np.int32) + WORLD.rank, 4)
        context.get(descriptor, result, offset=4)
        WORLD.Barrier()
    assert_array_equal(result, np.arange(count) + WORLD.rank)
    assert_array_equal(memory, [0, *range(LEFT, LEFT + count), 0])


def test_a_descriptor_is_a_small_value(context):
    with context.expose(bytearray(3)) as exposure:
        pickled = pickle.dumps(exposure.descriptor)
        assert len(pickled) < 100
        assert {pickle.loads(pickled)} == {exposure.descriptor}


def test_a_read_only_buffer_allows_only_gets(context):
    with context.expose(b"rank %6d" % WORLD.rank) as exposure:
        descriptor, result = of_right(exposure), bytearray(11)
        with fails_with(MPI.ERR_ACCESS, "read-only"):
            context.put(descriptor, b"x")
        context.get(descriptor, result)
        assert result == b"rank %6d" % RIGHT
        assert context.memory(exposure.descriptor).readonly
        WORLD.Barrier()


def test_an_exposure_holds_its_buffer_until_it_is_closed(context):
    memory = np.zeros(4)
    alive, exposure = weakref.ref(memory), context.expose(memory)
    del memory
    assert alive() is not None
    exposure.close()
    exposure.close()
    assert alive() is None


def test_bad_arguments_write_nothing(context):
    memory = np.zeros(8, np.uint8)
    with context.expose(memory) as exposure, direct.Context() as other, other.expose(memory):
        descriptor = of_right(exposure)
        for offset in (-1, 7):
            with fails_with(MPI.ERR_RMA_RANGE, f"bytes {offset}..{offset + 2} lie outside rank {RIGHT}'s 8 bytes"):
                context.put(descriptor, b"xx", offset)
        with fails_with(MPI.ERR_RMA_RANGE, "another context"):
            other.put(descriptor, b"x")
        with pytest.raises(TypeError, match="Descriptor"):
            context.put(exposure, b"x")
        with pytest.raises(TypeError, match="on_done must be callable"):
            context.put_async(descriptor, b"x", on_done=1)
        with pytest.raises(BufferError):
            context.get(descriptor, b"x")
        with pytest.raises((ValueError, BufferError), match="contiguous"):
            context.put(descriptor, np.ones(8, np.uint8)[::2])
        WORLD.Barrier()
        assert not memory.any()


@pytest.mark.parametrize("count", [1, 20_000])
def test_a_stale_descriptor_never_reaches_reused_memory(context, zeros, count):
    memory = zeros(count)
    with context.expose(memory) as exposure:
        stale = of_right(exposure)
        context.get(stale, np.empty(count))  # so that the origin knows the region
        WORLD.Barrier()
    with context.expose(memory) as exposure:
        fresh = of_right(exposure)
        for transfer in (context.put, context.get, context.put):
            with fails_with(MPI.ERR_RMA_RANGE, "stale"):
                transfer(stale, np.ones(count))
        WORLD.Barrier()
        assert not memory.any()
        WORLD.Barrier()
        context.put(fresh, np.ones(count))
        WORLD.Barrier()
        assert memory.all()


def test_a_stale_transfer_fails_alone(context):
    kept, events = np.zeros(2), queue.SimpleQueue()
    with context.expose(kept) as lasting:
        with context.expose(np.zeros(1), on_filled=lambda *event: events.put(event)) as brief:
            good, stale = of_right(lasting), of_right(brief)
            context.get(good, np.empty(1))
            context.get(stale, np.empty(1))
            WORLD.Barrier()
        WORLD.Barrier()
        before = context.put_async(good, np.ones(1))
        with fails_with(MPI.ERR_RMA_RANGE, "stale"):
            context.put_async(stale, np.ones(1))
            context.put(good, np.ones(1), 8)
            context.quiet()
        before.wait()
        context.quiet()
        WORLD.Barrier()
        assert kept[0] == 1
        assert events.empty()


def test_quiet_completes_many_transfers_whose_sources_were_dropped(context, zeros):
    count = 20 if is_slow() else 3000
    memory = zeros(count, int)
    with context.expose(memory) as exposure:
        descriptor = of_right(exposure)
        for index in range(count):
            context.put_async(descriptor, np.array([index]), 8 * index)
        context.quiet()
        WORLD.Barrier()
        assert_array_equal(memory, np.arange(count))


def test_a_flag_after_a_fence_arrives_after_the_data(context, zeros):
    count = 500_000
    memory = zeros(count + 1, int)
    with context.expose(memory) as exposure:
        descriptor = of_right(exposure)
        for turn in range(1, 4):
            context.put_async(descriptor, np.full(count, turn))
            context.fence()
            context.put_async(descriptor, np.array([turn]), 8 * count)
            while memory[-1] != turn:
                WORLD.Iprobe()
            assert memory[-2] == turn
            assert_array_equal(memory, turn)
            WORLD.Barrier()


def test_of_puts_between_fences_the_last_wins_and_callbacks_keep_their_order(context, zeros):
    count, memory, done = 20 if is_slow() else 1500, zeros(1, int), []
    with context.expose(memory) as exposure:
        descriptor, begun = of_right(exposure), []
        for turn in range(count):
            begun.append(context.put_async(descriptor, np.array([turn]), on_done=done.append))
            context.fence()
        context.get(descriptor, result := np.empty(1, int))
        context.quiet()
        assert (result[0], done) == (count - 1, begun)
        WORLD.Barrier()


def test_a_stale_transfer_behind_a_fence_fails_alone(context):
    kept = np.zeros(500_000)
    with context.expose(np.zeros(1)) as brief:
        stale = of_right(brief)
    with context.expose(kept) as lasting:
        good = of_right(lasting)
        context.put_async(good, np.ones(len(kept)))
        context.fence()
        with fails_with(MPI.ERR_RMA_RANGE, "stale"):
            context.put_async(stale, np.ones(1)).wait()
        context.put_async(good, np.array([2.0]))
        context.quiet()
        WORLD.Barrier()
        assert kept[:2].tolist() == [2, 1]


def test_callbacks_run_unprompted_in_one_other_thread(context, zeros):
    events, memory, result = queue.SimpleQueue(), zeros(3), np.zeros(1)

    def note(name, array):
        return lambda *details: events.put((name, (details, array.tolist(), threading.current_thread())))

    with context.expose(memory, on_filled=note("filled", memory), on_read=note("read", memory)) as exposure:
        descriptor = of_right(exposure)
        put = context.put_async(descriptor, np.array([5.0, 6.0]), 8, on_done=note("put", result))
        seen = dict(next_of(events) for _ in range(2))
        get = context.get_async(descriptor, result, 16, on_done=note("got", result))
        seen |= dict(next_of(events) for _ in range(2))
        WORLD.Barrier()
    assert seen["filled"][:2] == ((LEFT, 8, 16), [0, 5, 6])
    assert seen["read"][0] == (LEFT, 16, 8)
    assert seen["put"][0] == (put,)
    assert seen["got"][:2] == ((get,), [6])
    (thread,) = {thread for _, _, thread in seen.values()}
    assert thread is not threading.current_thread()


def test_closing_an_exposure_waits_for_its_callbacks(context):
    origins = []
    with context.expose(bytearray(WORLD.size), on_filled=lambda rank, *_: origins.append(rank)) as exposure:
        for descriptor in WORLD.allgather(exposure.descriptor):
            context.put(descriptor, b"x", WORLD.rank)
        WORLD.Barrier()
    assert sorted(origins) == list(range(WORLD.size))


def test_closing_the_context_waits_for_a_chain_of_callbacks():
    hops, token, seen = 9, np.zeros(1, int), []

    def pass_on(*_):
        seen.append(int(token[0]))
        if token[0] < hops:
            context.put_async(descriptor, token + 1)

    with direct.Context() as context:
        descriptor = of_right(context.expose(token, on_filled=pass_on))
        WORLD.Barrier()
        if WORLD.rank == 0:
            context.put_async(descriptor, np.array([1]))
    assert seen == [hop for hop in range(1, hops + 1) if hop % WORLD.size == WORLD.rank]
    with fails_with(MPI.ERR_WIN, "closed"):
        context.put(descriptor, token)


def test_a_callbacks_error_is_raised_once_by_quiet_and_on_all_ranks_by_close():
    context = direct.Context()
    descriptor = of_right(context.expose(bytearray(1)))
    context.put_async(descriptor, b"x", on_done=lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        context.quiet()
    context.quiet()
    if WORLD.rank == 0:
        context.put_async(descriptor, b"x", on_done=lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError if WORLD.rank == 0 else MPI.Exception, match="division"):
        context.close()
    context.close()


def test_threads_run_only_when_needed_and_end_with_the_context():
    before = set(threading.enumerate())
    with direct.Context() as context:
        context.put(of_right(context.expose(bytearray(1))), b"x")
        assert set(threading.enumerate()) <= before
        context.put(of_right(context.expose(bytearray(1), on_filled=lambda *_: None)), b"x")
    assert set(threading.enumerate()) <= before


def test_memory_on_a_peer_can_be_allocated_passed_on_and_freed():
    with direct.Context(allow_allocate=True) as context:
        descriptor, result = context.allocate(RIGHT, 100_000), np.ones(100_000, np.uint8)
        context.get(descriptor, result)
        assert not result.any()
        context.put(descriptor, b"abc", 5)
        descriptors = WORLD.allgather(descriptor)
        assert context.memory(descriptors[LEFT])[5:8] == b"abc"
        WORLD.Barrier()
        context.free(descriptors[RIGHT])
        WORLD.Barrier()
        for use in (lambda: context.put(descriptor, b"x"), lambda: context.free(descriptor)):
            with fails_with(MPI.ERR_RMA_RANGE, "stale"):
                use()
        with fails_with(MPI.ERR_NO_MEM):
            context.allocate(RIGHT, 1 << 55)
        context.free(context.allocate(RIGHT, 0))


def test_allocating_needs_the_owners_consent_and_good_arguments(context):
    if WORLD.size > 1:
        with fails_with(MPI.ERR_ACCESS, "allow_allocate"):
            context.allocate(RIGHT, 8)
    with fails_with(MPI.ERR_RANK):
        context.allocate(WORLD.size, 8)
    with fails_with(MPI.ERR_SIZE):
        context.allocate(WORLD.rank, -1)
    with context.expose(bytearray(1)) as exposure, fails_with(MPI.ERR_ARG, "not from `allocate`"):
        context.free(exposure.descriptor)
    context.free(context.allocate(WORLD.rank, 8))
