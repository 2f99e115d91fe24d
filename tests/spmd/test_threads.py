"""Eight Python threads use each part of the package at once. Without a GIL, they truly do."""

import sys
import sysconfig
import threading

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.arrays import is_slow
from support.threads import in_threads, needs_threads
from support.windows import WORLD, expose

import osc_rdma
from osc_rdma import direct

pytestmark = needs_threads
THREADS = 8


@pytest.fixture
def turns():
    return 2 if is_slow() else 150


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="this Python has a GIL")
def test_the_package_does_not_bring_back_the_gil():
    for name in osc_rdma.__all__:
        getattr(osc_rdma, name)
    assert not sys._is_gil_enabled()


def test_shareable_arrays_never_overlap():
    def work(thread):
        held = {}
        for turn, length in enumerate(np.random.default_rng(thread).choice([1, 70, 900, 20_000], 1500)):
            assert (held.get(turn % 16, np.array(thread)) == thread).all()
            held[turn % 16] = osc_rdma.zeros(length, "i8")
            assert not held[turn % 16].any()
            held[turn % 16][:] = thread

    in_threads(THREADS, work)


def test_datatypes_come_and_go(turns):
    with expose("create", np.zeros(64, "i8")) as w:

        def work(thread):
            for _ in range(turns):
                strided = MPI.INT64_T.Create_vector(4, 1, 1 + thread).Commit()
                for _ in range(3):
                    w.win.Accumulate(np.ones(4, "i8"), w.right, (0, 1, strided))
                strided.Free()

        with w.epoch():
            in_threads(THREADS, work)
        touched = np.outer(range(1, 1 + THREADS), range(4)).ravel()
        assert_array_equal(w.settled(), 3 * turns * np.bincount(touched, minlength=64))


def test_each_thread_makes_and_frees_windows():
    if is_slow():
        pytest.skip("each of its many collectives would take long")
    comms = [WORLD.Dup() for _ in range(THREADS)]

    def work(thread):
        for _ in range(3):
            with expose("allocate", np.zeros(1, "i8"), comms[thread]) as w:
                with w.epoch():
                    w.win.Put(np.array([thread]), w.right)
                assert w.settled()[0] == thread

    in_threads(THREADS, work)
    for comm in comms:
        comm.Free()


def test_an_array_keeps_exact_totals(turns):
    with osc_rdma.GlobalArray(4 * WORLD.size, int) as array:
        everything = np.arange(len(array))

        def work(_thread):
            tickets = []
            for _ in range(turns):
                array.accumulate(everything[2:], 1)
                array.accumulate_async(slice(2, None), 1).wait()
                tickets.append(array.fetch_op(0, 1))
            with array.lock():
                array[1] += 1
            return tickets

        tickets = in_threads(THREADS, work)
        array.sync()
        total = WORLD.size * THREADS * turns
        assert_array_equal(np.sort(WORLD.allgather(tickets), axis=None), np.arange(total))
        assert array[:].tolist() == [total, total // turns] + [2 * total] * (len(array) - 2)
        array.sync()


def test_each_task_is_drawn_once(turns):
    numbers = osc_rdma.tasks(10 * turns)
    drawn = [number for share in in_threads(THREADS, lambda _: list(numbers)) for number in share]
    assert sorted(WORLD.allreduce(drawn)) == list(range(10 * turns))


def test_a_store_gives_each_thread_its_samples(turns):
    with osc_rdma.Store.from_local([np.full(1 + each, 10 * WORLD.rank + each) for each in range(10)]) as store:

        def work(thread):
            for ids in np.random.default_rng(thread).integers(len(store), size=(turns, 5)):
                assert_array_equal(store.take_async(ids).wait()[0], np.repeat(ids, 1 + ids % 10))

        in_threads(THREADS, work)


def test_direct_transfers_each_have_their_callback(turns):
    memory, done = np.zeros((THREADS, turns), "i8"), []
    with direct.Context() as context, context.expose(memory) as exposure:
        theirs = WORLD.allgather(exposure.descriptor)[WORLD.rank - 1]

        def work(thread):
            for number in range(thread * turns, (thread + 1) * turns):
                context.put_async(theirs, np.array([number]), 8 * number, on_done=done.append)

        in_threads(THREADS, work)
        context.quiet()
        WORLD.Barrier()
        assert_array_equal(memory.ravel(), np.arange(memory.size))
        assert len(set(done)) == len(done) == memory.size


def test_a_callback_that_spins_holds_up_no_other_call():
    has_begun, may_end = threading.Event(), threading.Event()

    def spin(_transfer):
        has_begun.set()
        while not may_end.is_set():
            pass

    with direct.Context() as context, context.expose(bytearray(1)) as exposure:
        context.put_async(exposure.descriptor, b"a", on_done=spin)
        has_begun.wait()
        assert context.memory(exposure.descriptor) == b"a"
        may_end.set()
