"""What a forked child sees of shareable memory, and what that costs."""

import ctypes
import faulthandler
import os
import resource
import signal
import subprocess

import numpy as np
from mpi4py import MPI
from support.process import MIB, status_bytes
from support.scenarios import play

import osc_rdma

WORLD = MPI.COMM_WORLD
FORKS = os.fork, ctypes.PyDLL(None).fork  # the second runs none of Python's hooks


def status_of_child(body, meanwhile=lambda: None, fork=os.fork):
    """The child runs `body` only after the parent has run `meanwhile`."""
    reading, writing = os.pipe()
    if not (child := fork()):
        try:
            os.read(reading, 1)
            os._exit(0 if body() else 1)
        finally:
            os._exit(2)
    meanwhile()
    os.write(writing, b"g")
    os.close(reading)
    os.close(writing)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def values():
    for fork in FORKS:
        for size in (64, 100_000, 5 * MIB):
            values_of(size, fork)
    assert status_of_child(allocates) == 0


def values_of(size, fork):
    win, spread = MPI.Win.Allocate(size, comm=WORLD), osc_rdma.GlobalArray(WORLD.size * size, "u1")
    read = osc_rdma.GlobalArray(WORLD.size * MIB, "u1")
    read.reader()
    read.local[:] = 9
    memory, shared = MPI.Alloc_mem(size), read.local
    arrays = [np.frombuffer(memory, "u1"), np.frombuffer(win, "u1"), osc_rdma.zeros(size, "u1"), spread.local]
    arrays += [np.zeros(size, "u1") for _ in range(10 if size > MIB else 30)]
    for array in arrays:
        array[: size // 2] = 1  # the rest stays untouched

    def is_as_at_fork():
        is_same = all((array[: size // 2] == 1).all() and not array[size // 2 :].any() for array in arrays)
        for array in arrays:
            array[:] = 3
        return is_same and (shared == 9).all()

    def change():
        for array in arrays:
            array[:] = 2
        del arrays[-5:]
        WORLD.Barrier()

    assert status_of_child(is_as_at_fork, change, fork) == 0, (size, fork)
    assert all((array == 2).all() for array in arrays), "the child's writes reached its parent"
    MPI.Free_mem(memory)
    for each in (win, spread, read):
        each.free()


def allocates():
    memory = MPI.Alloc_mem(1000)
    arrays = np.frombuffer(memory, "u1"), osc_rdma.zeros(5 * MIB, "u1")
    is_right = not any(array.any() or array.ctypes.data % 64 for array in arrays)
    MPI.Free_mem(memory)
    return is_right


def costs():
    size = 32 * MIB
    store = osc_rdma.Store.from_local([np.ones(size, "u1")])
    spread = osc_rdma.GlobalArray(size, "u1")
    spread.local[:] = 1
    reader, sparse = spread.reader(), osc_rdma.zeros(1 << 30, "u1")
    sparse[:: 256 * MIB] = 1
    osc_rdma.empty(size // 2, "u1").fill(1)  # freed, but cached
    own, shared = status_bytes("RssAnon"), status_bytes("RssShmem")

    def has_no_copy():
        return status_bytes("RssAnon") < own + size // 4

    assert status_of_child(lambda: has_no_copy() and sparse[:: 128 * MIB].sum() == 4 and reader[5] == 1) == 0
    assert status_bytes("RssShmem") < shared + MIB
    sparse[:size] = 1
    assert status_of_child(has_no_copy) == 1
    subprocess.run(["true"], preexec_fn=lambda: has_no_copy() or os._exit(1), check=True)
    store.free()
    spread.free()


def no_room(total):
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    small, large = osc_rdma.zeros(8), osc_rdma.zeros(int(total) // 2, "u1")
    small[:] = large[:] = 1
    for fork in FORKS:
        assert status_of_child(small.all, fork=fork) == 0
        assert status_of_child(lambda: large[0], fork=fork) == -signal.SIGSEGV


play(values, costs, no_room)
