"""What only an RDMA card shows. `make test-rdma` runs these on two test hosts with one rank each, and no settings."""

import ctypes
import mmap
import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.interrupt import stopped
from support.windows import MAIN_FLAVORS, WORLD, expose

from osc_rdma._launcher import info

ORIGIN, TARGET = 0, 1
LARGE = 1 << 17  # words
SYS_MADVISE = 28  # on x86-64, as the guest is


@pytest.fixture(params=MAIN_FLAVORS)
def w(request):
    """Connected, with the target's region known."""
    with expose(request.param, np.zeros(LARGE, "i8")) as window:
        assert "ofi" in window.transports
        with window.epoch():
            window.win.Get(np.zeros(1, "i8"), window.right, window.at(window.right))
        WORLD.Barrier()
        yield window


def put_and_get(w, words):
    values, fetched = np.arange(words) + words, np.zeros(words, "i8")
    w.win.Put(values, TARGET, w.at(TARGET))
    w.win.Flush(TARGET)
    w.win.Get(fetched, TARGET, w.at(TARGET))
    w.win.Flush(TARGET)
    assert_array_equal(fetched, values)


def test_info_shows_ofi_over_verbs(capsys):
    info.report("")
    if WORLD.rank == 0:
        text = capsys.readouterr().out
        assert "to rank 1: shareable memory by ofi; ordinary memory by ofi" in text
        assert text.count("ofi: provider verbs;ofi_rxm on rxe0, from libfabric") == 2


def test_a_put_a_get_and_an_atomic_finish_while_the_target_sleeps(w, tmp_path):
    """Only the origin ends that sleep."""
    alarm = WORLD.bcast(tmp_path / "alarm", TARGET)
    if WORLD.rank == TARGET:
        os.mkfifo(alarm)
    WORLD.Barrier()
    if WORLD.rank == TARGET:
        assert alarm.read_text() == "done"
    else:
        with alarm.open("w") as bell, w.epoch():
            put_and_get(w, LARGE)
            w.win.Fetch_and_op(np.array([5]), old := np.zeros(1, "i8"), TARGET, w.at(TARGET))
            w.win.Flush(TARGET)
            assert old == LARGE
            bell.write("done")
    assert w.settled()[0] == (LARGE + 5) * WORLD.rank


def test_puts_and_gets_finish_while_the_target_process_is_stopped(w):
    pid = WORLD.bcast(os.getpid(), TARGET)
    if WORLD.rank == ORIGIN:
        with w.epoch(), stopped(pid):
            for words in (1, 100, 1000, LARGE):
                put_and_get(w, words)
    assert_array_equal(w.settled(), (np.arange(LARGE) + LARGE) * WORLD.rank)


@pytest.mark.parametrize(("words", "copies"), [(1, (0, 1)), (1000, (1, 1)), (LARGE, (0, 0))])
def test_a_put_or_a_get_is_one_work_request(w, words, copies):
    """A tiny put is injected. Other small buffers are copied, which is quicker than to register them."""
    port = w.win._core.domain.plan.far.port
    buffer = np.zeros(words, "i8")
    if WORLD.rank == ORIGIN:
        with w.epoch():
            for call, verb, copied in zip((w.win.Put, w.win.Get), ("writes", "reads"), copies, strict=True):
                for _ in range(2):  # the first may register the buffer
                    before = port.counts()
                    call(buffer, TARGET, w.at(TARGET))
                    w.win.Flush(TARGET)
                work = {name: count - before[name] for name, count in port.counts().items()}
                assert work == dict.fromkeys(work, 0) | {verb: 1, "copies": copied}
    WORLD.Barrier()


def test_new_pages_at_an_old_address_are_never_taken_for_the_old_ones(w):
    """The provider has a cache too. It can't hear of a change that is made by a bare system call."""
    if WORLD.rank == ORIGIN:
        buffer = np.frombuffer(mmap.mmap(-1, 8 * LARGE, mmap.MAP_PRIVATE), "i8")
        with w.epoch():
            for turn in (1, 2):
                buffer[:] = turn
                w.win.Put(buffer, TARGET, w.at(TARGET))
                w.win.Flush(TARGET)
                arguments = SYS_MADVISE, buffer.ctypes.data, buffer.nbytes, mmap.MADV_DONTNEED
                assert ctypes.CDLL(None).syscall(*map(ctypes.c_long, arguments)) == 0
    assert_array_equal(w.settled(), 2 * WORLD.rank)
