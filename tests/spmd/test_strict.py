"""The strict transport refuses what a card would, and windows are right on it however it is set."""

import mmap

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_array_equal
from support.process import Usage
from support.windows import WORLD, describe, expose, fails_with, hinted, locked, noise

from osc_rdma import Win
from osc_rdma.testing.strict import Strict

pytestmark = pytest.mark.skipif(WORLD.size == 1, reason="a rank alone uses no transport")
PAGE, RIGHT, LAST = mmap.PAGESIZE, (WORLD.rank + 1) % WORLD.size, WORLD.size - 1


@pytest.fixture
def strict(monkeypatch):
    """Set the transport for the windows that follow, and return the hints that choose it."""

    def configure(setting, rank=WORLD.rank):
        monkeypatch.setenv("OSC_RDMA_STRICT", setting if rank == WORLD.rank else "")
        return info

    with hinted(osc_rdma_transports="strict") as info:
        yield configure


def pages(count):
    return np.frombuffer(mmap.mmap(-1, count * PAGE), "u1")


class Card:
    """The transport alone, with the first of two pages registered on each rank."""

    def __init__(self):
        self.transport, self.memory = Strict(WORLD), pages(2)
        self.own_key = self.transport.register(self.memory.ctypes.data, PAGE)
        self.address, self.key = WORLD.allgather((self.memory.ctypes.data, self.own_key))[RIGHT]
        self.transport.connect(RIGHT)

    def put(self, start, size, offset):
        self.transport.put(RIGHT, self.memory[start:][:size].data, self.address + offset, self.key)

    def close(self):
        WORLD.Barrier()
        self.transport.deregister(self.own_key)
        self.transport.close()


@pytest.mark.parametrize("alignment", [4, 8, 64])
def test_it_refuses_what_is_unaligned_unregistered_or_too_large(strict, alignment):
    strict(f"alignment={alignment},fragment=128")
    card, half = Card(), alignment // 2
    card.memory[:] = WORLD.rank
    for start, size, offset, complaint in (
        (half, alignment, 0, "not aligned"),
        (0, half, 0, "not aligned"),
        (0, alignment, half, "not aligned"),
        (0, 192, 0, "fragment has 192 bytes"),
        (PAGE - 64, 128, 0, "origin's bytes .* not registered"),
        (0, 128, PAGE - 64, "outside rank"),
        (0, 64, -64, "outside rank"),
    ):
        with pytest.raises(OSError, match=complaint):
            card.put(start, size, offset)
            card.transport.flush(RIGHT)
    for offset, key, complaint in ((4, card.key, "aligned"), (PAGE, card.key, "outside"), (0, card.key % 2**32, "key")):
        with pytest.raises(OSError, match=complaint):
            card.transport.fetch_add(RIGHT, card.address + offset, key, 1)
    with pytest.raises(OSError, match="whole pages"):
        card.transport.register(card.memory.ctypes.data, 100)
    card.close()
    assert_array_equal(card.memory, WORLD.rank)


@pytest.mark.unchecked("it drives the plug-in itself, with puts that overlap")
def test_puts_land_at_the_flush_and_in_any_order(strict):
    strict("")
    card, winners = Card(), set()
    words = card.memory.view("i8")
    for _ in range(8):
        words[:20] = np.arange(20)
        WORLD.Barrier()
        for index in range(1, 20):
            card.put(8 * index, 8, 0)
        assert card.transport.fetch_add(RIGHT, card.address, card.key, 0) == 0
        card.transport.flush(RIGHT)
        winners.add(card.transport.fetch_add(RIGHT, card.address, card.key, 0))
        WORLD.Barrier()
    assert len(winners) > 2 and 0 not in winners
    card.close()


def test_a_key_must_still_be_live_when_its_put_lands(strict):
    strict("")
    card, spare = Card(), pages(1)
    key = card.transport.register(spare.ctypes.data, PAGE)
    card.address, card.key = WORLD.allgather((spare.ctypes.data, key))[RIGHT]
    card.memory[:] = 1
    card.put(0, 8, 0)
    card.transport.deregister(key)
    successor = card.transport.register(spare.ctypes.data, PAGE)
    WORLD.Barrier()
    with pytest.raises(OSError, match=r"key .* is not registered"):
        card.transport.flush(RIGHT)
    WORLD.Barrier()
    card.transport.deregister(successor)
    card.close()
    assert not spare.any()


def test_a_full_queue_refuses_until_a_flush(strict):
    strict("depth=2")
    card = Card()
    for _ in range(2):
        card.put(0, 8, 8)
        card.put(0, 8, 16)
        with pytest.raises(BlockingIOError):
            card.put(0, 8, 24)
        card.transport.flush(RIGHT)
    card.close()


@pytest.mark.parametrize("setting", ["alignment=16", "alignment=64,fragment=32", "depht=1", "depth", "fail=-1"])
def test_a_bad_setting_on_one_rank_is_refused_on_all(strict, setting):
    with fails_with(MPI.ERR_INFO_VALUE, "OSC_RDMA_STRICT must be"):
        Win.Allocate(8, 1, strict(setting, LAST), WORLD)


@pytest.mark.parametrize("alignment", [4, 8, 64])
def test_unaligned_writes_never_disturb_bytes_that_their_owner_is_storing_to(strict, flavor, alignment):
    """Rank 0 stores to every byte that no peer owns, and finds there only what it last stored."""
    width = 75
    spans = [slice(3 + (width + 2) * rank, 3 + (width + 2) * rank + width) for rank in range(LAST)]
    size = 128 * WORLD.size
    with expose(flavor, np.zeros(size, "u1"), info=strict(f"alignment={alignment}")) as w:
        own = np.ones(size, bool)
        for span in spans:
            own[span] = False
        with w.epoch():
            for turn in range(1, 9 if w.rank else 0):
                mine, seen = np.full(width, turn, "u1"), np.zeros(width, "u1")
                place = w.at(0, spans[w.rank - 1].start)
                w.win.Put(mine, 0, place)
                w.win.Flush(0)
                w.win.Get_accumulate(mine, seen, 0, place)
                w.win.Flush(0)
                assert_array_equal(seen, turn)
            finished, stored = w.comm.Ibarrier(), 0
            while w.rank == 0 and not finished.Test():
                assert (w.local[own] == stored).all()
                w.local[own] = stored = (stored + 1) % 256
            finished.Wait()
        assert_array_equal(w.settled()[~own], 0 if w.rank else 16)


@pytest.mark.parametrize("dtype", ["i2", "i4", "i8"])
def test_an_unaligned_compare_and_swap_fetches_its_own_bytes_from_an_aligned_fragment(strict, dtype):
    expected = noise(256, 0)
    with expose("create", expected, info=strict("alignment=64")) as w:
        with w.epoch():
            for offset in (1, 13, 63, 127):
                held = expected[offset:][: np.dtype(dtype).itemsize].view(dtype)
                for compare in (held + 1, held.copy()):
                    old = np.zeros_like(held)
                    w.win.Compare_and_swap(~held, compare, old, w.right, offset)
                    w.win.Flush(w.right)
                    assert old == held
                held[:] = ~held
        assert_array_equal(w.settled(), expected)


@pytest.mark.parametrize("alignment", [4, 8, 64])
def test_transfers_go_on_when_resources_run_out(strict, flavor, alignment):
    values = np.arange(1, 700, dtype="i2")
    info = strict(f"alignment={alignment},fragment=64,depth=1")
    with expose(flavor, np.zeros(1 + WORLD.size * values.size, "i2"), info=info) as w:
        got = np.zeros((w.size, values.size), "i2")
        with w.epoch():
            for call in (w.win.Put, w.win.Accumulate, w.win.Get):
                for target in range(w.size):
                    call(got[target] if call == w.win.Get else values, target, w.at(target, 1 + w.rank * values.size))
                w.win.Flush_all()
        assert_array_equal(got, np.tile(2 * values, (w.size, 1)))
        assert_array_equal(w.settled(), [0, *got.ravel()])


@pytest.mark.parametrize("failing", [1, 2], ids=["control block", "memory"])
def test_a_failed_registration_fails_creation_on_all_and_leaks_nothing(strict, failing):
    """The transport itself raises if it is closed with a registration left."""
    info = strict(f"fail={failing}", LAST)

    def attempt():
        memory = mmap.mmap(-1, PAGE)
        with fails_with(MPI.ERR_NO_MEM, f"registration {failing} fails"):
            Win.Create(memory, 1, info, WORLD)
        return memory

    attempt()
    before = Usage.now()
    memories = [attempt() for _ in range(10)]
    Usage.now()  # collects the tracebacks
    while memories:
        memories.pop().close()  # which a window that still held it would prevent
    growth = before.growth()
    assert growth.descriptors < 5
    assert growth.mappings < 8


@pytest.mark.parametrize("failing", [2, 3], ids=["region", "table"])
@pytest.mark.unchecked("the ledger has registrations too")
def test_a_failed_registration_rolls_attach_back(strict, failing, monkeypatch):
    live, register, deregister = set(), Strict.register, Strict.deregister
    monkeypatch.setattr(Strict, "register", lambda *args: (key := register(*args), live.add(key))[0])
    monkeypatch.setattr(Strict, "deregister", lambda self, key: (deregister(self, key), live.remove(key)))
    local = pages(1).view("i8")
    w = describe(Win.Create_dynamic(strict(f"fail={failing}"), WORLD), local, local.ctypes.data)
    before = set(live)
    with fails_with(MPI.ERR_RMA_ATTACH, f"registration {failing} fails"):
        w.win.Attach(local)
    assert live == before
    w.comm.Barrier()
    with locked(w.win, w.right), fails_with(MPI.ERR_RMA_RANGE):
        w.win.Put(np.array([-1]), w.right, w.at(w.right))
    w.comm.Barrier()
    w.win.Attach(local)
    w.comm.Barrier()
    with locked(w.win, w.right):
        w.win.Put(np.array([5]), w.right, w.at(w.right, 1))
    assert_array_equal(w.settled()[:2], [0, 5])
    w.win.Free()
    assert not live


@pytest.mark.unchecked("the ledger has registrations too")
def test_a_failed_registration_of_the_pool_fails_one_operation_and_leaves_no_lock(strict):
    local, one = pages(1).view("i8"), np.ones(1, "i8")
    w = describe(Win.Create(local, 1, strict("fail=3"), WORLD), local)
    with w.epoch():
        with fails_with(MPI.ERR_NO_MEM, "registration 3 fails"):
            w.win.Accumulate(one, 0)
        w.win.Accumulate(one, 0)
    assert w.settled()[0] == (0 if w.rank else w.size)
    w.win.Free()
