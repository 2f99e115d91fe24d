"""Scenarios for `GlobalDict`, `TaskPool` and `GlobalArray.batch`."""

import ctypes
import os
import resource
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.process import MIB
from support.reporting import abort, report
from support.scenarios import play
from support.windows import WORLD, fails_with

from osc_rdma import GlobalArray, GlobalDict, TaskPool
from osc_rdma._system.errors import PEER_LOST

LAST = WORLD.size - 1


def own_shard():
    """The path of its file, which is the only huge one."""
    return next(path for path in Path("/proc/self/fd").iterdir() if path.exists() and path.stat().st_size >> 38)


def memory_returns():
    def taken():
        d.sync()
        return WORLD.allreduce(own_shard().stat().st_blocks * 512)

    with GlobalDict(WORLD) as d:
        keys = range(WORLD.rank, 4000, WORLD.size)
        d.update((key, bytes(10_000)) for key in keys)
        assert 40_000_000 < taken() < 90_000_000
        for key in keys[1:]:
            del d[key]
        assert taken() < 2 * MIB * WORLD.size
        assert d[keys[0]] == bytes(10_000)


def threads():
    def work(name):
        for step in range(40):
            d[name] = value = (name, bytes([step]) * (step % 5 * 70_000))
            assert d.pop(name) == value

    with GlobalDict(WORLD) as d, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [(WORLD.rank, number) for number in range(4)]))


def owner_keeps_the_gil(fifo):
    with GlobalDict(WORLD, value_dtype=int) as d:
        len(d)
        if WORLD.rank:
            ctypes.PyDLL(None).open(fifo.encode(), os.O_RDONLY)  # until rank 0 opens it too
        else:
            keys = np.tile(np.arange(250_000), 2)  # more than are combined at a time
            d.accumulate(keys, keys)
            assert (len(d), d.pop(5)) == (250_000, 10)
            assert (d.take(keys, 10) == 2 * keys).all()
            open(fifo, "w").close()


def never_freed():
    """Rank 0 reads when the others have come to their end."""
    d = GlobalDict(WORLD)
    d.update(dict.fromkeys(range(50), WORLD.size))
    d.sync()
    if WORLD.rank == 0:
        time.sleep(0.3)
        report("total:", sum(d.values()))
    sys.exit()


def interrupted_batches():
    """Two operators take turns, so that most of the time goes into sending."""
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    with GlobalArray(WORLD.size, int) as a:
        for turn in range(0 if WORLD.rank else 100):
            a[LAST] = taken = 0
            with pytest.raises(KeyboardInterrupt), a.batch():
                signal.setitimer(signal.ITIMER_REAL, 1e-5 * (10 + turn))
                while True:
                    a.accumulate(LAST, 1)
                    taken += 1
                    a.accumulate(LAST, 0, np.maximum)
            assert taken <= a[LAST] <= taken + 1  # the call that was interrupted may have counted
    signal.signal(signal.SIGALRM, before)


def survive(wait):
    """A survivor stays until all have their error, so none learns of the death from another's end."""
    with fails_with(PEER_LOST, f"rank {LAST} is lost"):
        wait()
    report("named by:", WORLD.rank)
    all_named = survivors.Ibarrier()
    while not all_named.Test():
        time.sleep(0.005)
    abort()


def killed_amid_a_change():
    """The last rank dies of a bus error while it holds the lock of its neighbour's shard."""
    d = GlobalDict(WORLD)
    len(d)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    d.sync()
    if WORLD.rank == LAST - 1:
        os.truncate(own_shard(), resource.getpagesize())

    def count_for_ever():
        d.sync()
        if WORLD.rank == LAST:
            d.update(dict.fromkeys(range(1000)))
        while True:
            len(d)

    survive(count_for_ever)


def killed_in_a_task():
    """Each rank has one task at first. Whichever rank 0 runs makes another."""

    def loop():
        pool = TaskPool([None], WORLD)
        for number, task in enumerate(pool):
            if not number:
                WORLD.Barrier()
            if WORLD.rank == LAST:
                time.sleep(0.1)  # for the others to leave the barrier
                os.kill(os.getpid(), signal.SIGKILL)
            if WORLD.rank == 0:
                pool.put(task)

    survive(loop)


survivors = WORLD.Split(WORLD.rank == LAST)
play(
    memory_returns,
    threads,
    owner_keeps_the_gil,
    never_freed,
    interrupted_batches,
    killed_amid_a_change,
    killed_in_a_task,
)
