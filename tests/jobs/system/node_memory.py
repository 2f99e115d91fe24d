"""When the pages of large windows come and go, and who sees a forked child's writes."""

import ctypes
import mmap
import os
import sys
import time
from pathlib import Path

import numpy as np
from mpi4py import MPI
from support.process import MIB, shared_on_host, status_bytes
from support.reporting import report
from support.scenarios import play
from support.windows import WORLD, hinted

import osc_rdma
from osc_rdma import Win

libc = ctypes.CDLL(None)


def taken(array):
    """The bytes of the array that have pages, whoever has touched them."""
    start = array.ctypes.data - array.ctypes.data % mmap.PAGESIZE
    pages = np.zeros(-(-(array.ctypes.data + array.nbytes - start) // mmap.PAGESIZE), "u1")
    assert libc.mincore(ctypes.c_void_p(start), ctypes.c_size_t(pages.size * mmap.PAGESIZE), pages.ctypes) == 0
    return np.count_nonzero(pages & 1) * mmap.PAGESIZE


def windows_of(size):
    yield Win.Allocate(size, comm=WORLD)
    yield Win.Allocate_shared(size, comm=WORLD)
    with hinted(alloc_shared_noncontig="true") as info:
        yield Win.Allocate_shared(size, 1, info, WORLD)


def untouched():
    for size in (3 * MIB, 8 * MIB, 1024 * MIB):
        for win in windows_of(size):
            memory = np.frombuffer(win.tomemory(), "u1")
            memory[:: size // 4] = 1
            time.sleep(0.15 * (size > 8 * MIB))  # for the thread that makes huge pages
            assert taken(memory) <= 6 * mmap.PAGESIZE, (size, win.flavor, taken(memory))
            win.Free()
    osc_rdma.install()
    assert taken(np.frombuffer(MPI.Alloc_mem(64 * MIB), "u1")) <= mmap.PAGESIZE


def returned():
    size, other = 96 * MIB, 1 - WORLD.rank
    ballast = Win.Allocate(4 * size, comm=WORLD)  # the heap's cache may grow with the memory in use
    before = shared_on_host()
    for win in windows_of(size):
        np.frombuffer(win.tomemory(), "u1")[:] = 1 + WORLD.rank
        view = np.frombuffer(win.Shared_query(other)[0], "u1")
        win.Lock_all()
        win.Get(bytearray(8), other)
        win.Unlock_all()
        win.Free()
        assert shared_on_host() - before > size
        assert view[::4096].min() == view[::4096].max() == 1 + other
        del view
        assert shared_on_host() - before < size // 2
    ballast.Free()


def forgotten_by_viewers():
    """An MPI drops a registration when this process unmaps its pages; it never hears of what another does."""
    for size in (2 * MIB, 16 * MIB):
        for win in windows_of(size):
            np.frombuffer(win.tomemory(), "u1")[:] = 1
            win.Fence()
            view = np.frombuffer(win.Shared_query(1 - WORLD.rank)[0], "u1")
            assert view.all()
            win.Free()
            mapped = status_bytes("RssShmem")
            del view
            assert mapped - status_bytes("RssShmem") > size * 3 // 4, (size, mapped, status_bytes("RssShmem"))


def merged():
    def huge():
        fields = dict(line.split(":") for line in Path("/proc/self/smaps_rollup").read_text().splitlines()[1:])
        return int(fields["ShmemPmdMapped"].split()[0]) * 1024

    at_once = osc_rdma.empty(16 * MIB, "u1")
    at_once[:] = 0
    if not WORLD.allreduce(huge() > 0, MPI.LAND):
        report("unavailable:", "this kernel gives no huge pages on request")
        sys.exit()
    for win in windows_of(16 * MIB):
        before, memory = huge(), np.frombuffer(win.tomemory(), "i8")
        memory[: memory.size // 2] = values = np.arange(memory.size // 2)
        while huge() < before + 4 * MIB:
            assert np.array_equal(memory[: values.size], values)
            time.sleep(0.02)
        assert np.array_equal(memory[: values.size], values)
        assert taken(memory) <= 8 * MIB + 2 * mmap.PAGESIZE
        win.Free()
        del memory


def forked():
    live = []
    for size in [8 * MIB] + [16] * 20:  # more than have descriptors
        for hints in ({}, {"alloc_shared_noncontig": "true"}):
            with hinted(**hints) as info:
                live.append(Win.Allocate_shared(size, 8, info, WORLD))
    parts = [np.frombuffer(win.Shared_query(1 - WORLD.rank)[0], "i8") for win in live]
    if not (child := os.fork()):
        for part in parts:
            part[-1] = 10 + WORLD_RANK
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    WORLD.Barrier()
    assert [np.frombuffer(win, "i8")[-1] for win in live] == [11 - WORLD.rank] * len(live)

    # A child that outlives the window writes to no later one.
    reading, writing = os.pipe()
    if not (child := os.fork()):
        os.read(reading, 1)
        for part in parts:
            part[:] = -1
        os._exit(0)
    while live:
        live.pop().Free()
    parts.clear()
    later = [Win.Allocate_shared(size, comm=WORLD) for size in (8 * MIB, 16)]
    os.write(writing, b"g")
    assert os.waitpid(child, 0)[1] == 0
    WORLD.Barrier()
    assert not any(np.frombuffer(win, "u1").any() for win in later)


WORLD_RANK = WORLD.rank  # a forked child must not ask MPI
play(untouched, returned, forgotten_by_viewers, merged, forked)
