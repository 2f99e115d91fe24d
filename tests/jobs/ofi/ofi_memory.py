"""Which memory is registered with a card, and for how long. Rank 0 is the origin."""

import contextlib
import mmap
import os
import sys
import tempfile
import threading
import weakref
from pathlib import Path

import numpy as np
from mpi4py import MPI
from support import network
from support.limited import Fault
from support.ofi import counted, hosts_with_cards
from support.process import MIB
from support.reporting import report
from support.scenarios import play
from support.windows import MAIN_FLAVORS, WORLD, dynamic_over, expose, fails_with, locked

import osc_rdma
from osc_rdma._memory import numpy_allocator
from osc_rdma._memory.huge_pages import take
from osc_rdma._transports.ofi import choice

SIZE = 1 << 16
card = hosts_with_cards("cxi" if "read_only" in sys.argv else "verbs")
random = np.random.default_rng(WORLD.rank)


def round_trip(w, buffer):
    """Put new bytes from the buffer, and get them back into it."""
    view = np.frombuffer(buffer, "u1")
    expected = random.integers(256, size=view.size, dtype="u1")
    view[:] = expected
    w.win.Put(buffer, 1, w.at(1))
    w.win.Flush(1)
    view[:] = 0
    w.win.Get(buffer, 1, w.at(1))
    w.win.Flush(1)
    assert np.array_equal(view, expected)


def as_origin(*checks, flavor="create"):
    with expose(flavor, np.zeros(2 * MIB, "u1")) as w:
        assert "ofi" in w.transports
        for check in checks if w.rank == 0 else ():
            with locked(w.win, 1):
                check(w)
        WORLD.Barrier()


def freed_arrays_leave_the_cache(w):
    for allocate in 3 * (np.zeros, osc_rdma.zeros):  # allocators give a freed address out again
        array = allocate(SIZE, "u1")
        address = MPI.Get_address(array)
        with counted() as work:
            round_trip(w, array)
            round_trip(w, memoryview(array)[8:])
        assert work["registrations"] == 1
        assert card.is_registered(address)
        del array
        assert not card.is_registered(address), allocate


def replaced_contents_leave_the_cache(w):
    state = np.ones(SIZE, "u1").__reduce__()[2]
    for replace in (lambda array: array.resize(MIB, refcheck=False), lambda array: array.__setstate__(state)):
        array = np.zeros(SIZE, "u1")
        address = MPI.Get_address(array)
        round_trip(w, array)
        assert card.is_registered(address)
        replace(array)
        assert not card.is_registered(address)
        round_trip(w, array)


def other_memory_is_never_cached(w):
    with mmap.mmap(-1, SIZE) as mapping:
        for buffer in (mapping, np.frombuffer(mapping, "u1"), bytearray(SIZE)):
            with counted() as work:
                round_trip(w, buffer)
            assert (work["registrations"], work["copies"]) == (2, 0)
            assert not card.is_registered(MPI.Get_address(buffer))


def the_cache_is_bounded(w):
    regions, before = card.state.regions, card.state.registered_bytes
    arrays = [np.zeros(SIZE // 4, "u1") for _ in range(400)]
    for array in arrays:
        round_trip(w, array)
    assert 0 < card.state.regions - regions <= 256

    card.memlock = MIB
    for array in arrays:
        round_trip(w, array)
    assert 0 < card.state.registered_bytes - before <= MIB // 4


def unflushed_transfers_let_go_of_their_buffers(w):
    """A program that never waits must not keep all its temporary arrays, and their locked pages."""
    references = []
    for _ in range(10):
        array = np.zeros(SIZE, "u1")
        references.append(weakref.ref(array))
        w.win.Put(array, 1, w.at(1))
        network.wait_until(lambda: not card.state.in_flight)
    assert sum(reference() is not None for reference in references) <= 2


def cache():
    as_origin(
        freed_arrays_leave_the_cache,
        replaced_contents_leave_the_cache,
        other_memory_is_never_cached,
        the_cache_is_bounded,
        unflushed_transfers_let_go_of_their_buffers,
    )
    numpy_allocator.use()  # as under --share-numpy
    for flavor in MAIN_FLAVORS:
        as_origin(freed_arrays_leave_the_cache, flavor=flavor)
    assert card.state.regions == 1  # the pool


def the_cache_makes_way(w):
    first, second = np.zeros(SIZE, "u1"), np.zeros(SIZE, "u1")
    card.profile.most_registered = card.state.registered_bytes + SIZE
    with counted() as work:
        round_trip(w, first)
        round_trip(w, second)
    assert (work["registrations"], work["copies"]) == (2, 0)


def the_pool_carries_the_rest(w):
    with counted() as work:
        round_trip(w, np.zeros(2 * MIB - 5, "u1"))
    assert work["registrations"] == 0
    assert work["copies"] == work["writes"] + work["reads"] == 64


def messages_carry_everything(w):
    with counted() as work:
        for size in (1, 5000, 2 * MIB):
            round_trip(w, np.zeros(size, "u1"))
    assert work["writes"] == work["reads"] == 0


def limit():
    as_origin(the_cache_makes_way, the_pool_carries_the_rest)
    card.profile.most_registered = card.state.registered_bytes
    for flavor in MAIN_FLAVORS:
        as_origin(messages_carry_everything, flavor=flavor)


def forks_amid_transfers(w):
    source, result = np.full(MIB, 7, "u1"), np.zeros(MIB, "u1")
    round_trip(w, result)
    w.win.Put(source, 1, w.at(1))
    w.win.Flush(1)
    w.win.Get(result, 1, w.at(1))
    if not (child := os.fork()):
        result[:] = w.local[:] = 1
        del source  # a registration that ends in the child is still the parent's
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    w.win.Flush(1)
    assert (result == 7).all()
    assert not w.local.any()
    round_trip(w, source)


def fork():
    as_origin(forks_amid_transfers)


def fork_unsafe():
    """A fork would take a private page from under its registration, so only shared pages may have one."""
    choice._is_fork_safe = lambda *_: False

    def only_shared_pages_are_registered(w):
        private, shared = np.zeros(SIZE, "u1"), osc_rdma.zeros(SIZE, "u1")
        with counted() as work:
            round_trip(w, private)
            round_trip(w, shared)
        assert work["writes"] == 2
        assert not card.is_registered(MPI.Get_address(private))
        assert card.is_registered(MPI.Get_address(shared))

    as_origin(only_shared_pages_are_registered, forks_amid_transfers, flavor="create-shareable")
    as_origin(messages_carry_everything, forks_amid_transfers, flavor="create")
    as_origin(messages_carry_everything, flavor="dynamic")


def detach():
    """Each `Detach` begins while the origin's card holds back a write to the region."""
    with dynamic_over(np.zeros(SIZE, "u1")) as w, w.epoch():
        for value in (1, 2, 3):
            data, address = np.full(SIZE, value, "u1"), w.at(1)
            if w.rank == 1:
                w.win.Attach(w.local)
                assert not card.is_registered(address)
            WORLD.Barrier()
            if w.rank == 0:
                round_trip(w, np.zeros(8, "u1"))
                card.profile.fault = Fault.DELAYS_A_WRITE
                w.win.Put(data, 1, address)
                threading.Timer(0.1, setattr, (card.profile, "fault", Fault.SOUND)).start()
            WORLD.Barrier()
            if w.rank == 1:
                assert card.is_registered(address)
                w.win.Detach(w.local)
                assert (w.local == value).all()
                assert not card.is_registered(address)
            WORLD.Barrier()
            if w.rank == 0:
                with fails_with(MPI.ERR_RMA_RANGE, "rank 1"):
                    w.win.Put(0 * data, 1, address)
                    w.win.Flush(1)
            WORLD.Barrier()
            assert w.rank == 0 or (w.local == value).all()


def read_only():
    def a_put_arrives(w):
        with tempfile.TemporaryFile(buffering=0) as file:
            file.write(expected := random.bytes(MIB))
            mapping = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        for size in (1000, MIB):
            w.win.Put(memoryview(mapping)[-size:], 1, w.at(1))
            w.win.Flush(1)
            w.win.Get(found := bytearray(size), 1, w.at(1))
            w.win.Flush(1)
            assert found == expected[-size:]

    as_origin(a_put_arrives)


def touch_everyone(w):
    with w.epoch():
        for rank in range(WORLD.size):
            w.win.Put(np.ones(1, "u1"), rank, w.at(rank, w.rank))
    assert w.settled()[: WORLD.size].all()


def peers():
    with expose("create", np.zeros(WORLD.size, "u1")) as w:
        before = card.state.registered_bytes
        WORLD.Barrier()
        touch_everyone(w)
        assert card.state.registered_bytes - before < MIB


def reserve(flavor):
    """Windows of halving sizes would fill the limit to its last page, before most connections are made."""
    card.memlock = card.profile.most_registered = 96 * MIB
    with contextlib.ExitStack() as stack:
        for order in range(25, 11, -1):
            w = stack.enter_context(expose(flavor, np.zeros(1 << order, "u1")))
            with locked(w.win, w.right):
                w.win.Get(np.zeros(1, "u1"), w.right, w.at(w.right))  # which registers a dynamic window's region
            WORLD.Barrier()
        assert card.state.registered_bytes > 72 * MIB
        touch_everyone(w)


def huge_pages():
    """A card holds on to the pages that it finds."""

    def huge_bytes():
        return 1024 * int(Path("/proc/self/smaps_rollup").read_text().partition("ShmemPmdMapped:")[2].split()[0])

    win = osc_rdma.Win.Allocate(16 * MIB, comm=WORLD)
    address, at_first = win.tomemory().address, huge_bytes()
    assert card.is_registered(address)
    take(address, 16 * MIB)
    if not huge_bytes():
        report("no huge pages")
    assert huge_bytes() == at_first
    win.Free()


play(read_only, peers, reserve, huge_pages, cache, limit, fork, fork_unsafe, detach)
