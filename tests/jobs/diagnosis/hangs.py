"""Ranks that wait for each other, or only seem to. A report must name the lines that end in `# !`."""

import os
import sys
import threading
import time

import numpy as np
from mpi4py import MPI
from support.reporting import finish
from support.windows import fails_with, group_of, keep_progressing

import osc_rdma

comm = MPI.COMM_WORLD
rank, last = comm.rank, comm.size - 1
win, other = (osc_rdma.Win.Allocate(8, comm=comm) for _ in range(2))


def ring_of_locks():
    win.Lock(rank)
    comm.Barrier()
    win.Lock((rank + 1) % comm.size)  # !


def locks_of_bystanders():
    if rank in (1, 2):
        win.Lock(0 if rank == 1 else last)
    comm.Barrier()
    if rank in (1, 2):
        win.Lock(last if rank == 1 else 0, MPI.LOCK_SHARED)  # !
    time.sleep(60)


def lock_all_and_fence():
    if rank == last:
        win.Lock_all()
    comm.Barrier()
    if rank == 0:
        win.Lock(0)  # !
    other.Fence()  # !


def fences_of_two_windows():
    (win if rank else other).Fence()  # !


def starts_before_posts():
    with group_of(comm, [last - rank]) as partner:
        win.Start(partner)  # !


def wait_for_one_of_two():
    with group_of(comm, [0] if rank else [1, 2]) as partners:
        win.Start(partners) if rank else win.Post(partners)
    if rank == 1:
        win.Complete()
    win.Wait() if rank == 0 else other.Fence()  # !


def creation_and_free():
    win.Free() if rank else osc_rdma.Win.Allocate(8, comm=comm)  # !


def windows_of_pairs():
    pairs = [comm.Split((rank + shift) % comm.size // 2) for shift in (0, 1)]
    windows = [osc_rdma.Win.Allocate(8, comm=pair) for pair in pairs]
    windows[rank % 2].Fence()  # !


def mutex_and_sync():
    array = osc_rdma.GlobalArray(4)
    with array.lock():  # !
        array.sync()  # !


def array_creation_and_sync():
    array = osc_rdma.GlobalArray(4)
    osc_rdma.GlobalArray(4) if rank else array.sync()  # !


def share_and_save():
    array = osc_rdma.GlobalArray(4)
    array.save(os.devnull) if rank else osc_rdma.share(0)  # !


def creation_among_fewer_ranks():
    pair = comm.Split(rank == last)
    osc_rdma.GlobalArray(4, comm=pair) if rank == 0 else win.Fence()  # !


def unequal_updates():
    array = osc_rdma.GlobalArray(4 * comm.size, ghosts=1)
    array.update_ghosts()
    array.sync() if rank == last else array.update_ghosts()  # !


def ring_of_collective_calls():
    """Each rank makes one with the next, which is in its own."""
    pairs = [comm.Split((rank + shift) % comm.size // 2) for shift in (0, 1)]
    arrays = [osc_rdma.GlobalArray(2, comm=pair) for pair in pairs]
    dicts = [osc_rdma.GlobalDict(comm=pair) for pair in pairs]
    pools = [osc_rdma.TaskPool(comm=pair) for pair in pairs]
    pair, array, data = pairs[rank % 2], arrays[rank % 2], np.zeros(2)
    calls = [
        lambda: osc_rdma.GlobalDict(comm=pair),  # !
        lambda: dicts[rank % 2].sync(),  # !
        lambda: osc_rdma.TaskPool(comm=pair),  # !
        lambda: list(pools[rank % 2]),  # !
        lambda: osc_rdma.share_array(data, pair),  # !
        lambda: osc_rdma.Store.from_dataset(data, pair),  # !
        lambda: osc_rdma.Store.from_arrays({"x": data}, pair),  # !
        lambda: osc_rdma.GlobalArray.from_array(data, pair),  # !
        lambda: array.write_to(data),  # !
        lambda: array.reduce(np.add),  # !
    ]
    calls[rank]()


def mismatches():
    array = osc_rdma.GlobalArray(4)
    calls = [(win.Free, win.Fence), (win.Fence, lambda: win.Set_num_notify(1))]
    calls += [(lambda: win.Set_num_notify(1), win.Free), (array.sync, array.free)]
    for odd, usual in calls:
        with fails_with(MPI.ERR_RMA_SYNC, "collective call"):
            odd() if rank == last else usual()
    win.Set_num_notify(1)
    win.Fence()
    win.Put_notify(bytes([1 + rank]), (rank + 1) % comm.size)
    win.Fence()
    assert (win.tomemory()[0], win.Get_notify_value()) == (1 + (rank - 1) % comm.size, 1)
    win.Free()


def slow_ranks():
    """The last rank holds a lock, and waits for the first, who is only slow. Others wait for that lock."""
    other.Lock_all()
    if rank == last:
        win.Lock(last)
    comm.Barrier()
    if rank == 0:
        time.sleep(3)
    elif rank != last:
        win.Lock(last)  # !
        win.Unlock(last)
    if rank in (0, last):
        with group_of(comm, [last - rank]) as partner:
            third.Post(partner) if rank == 0 else third.Start(partner)  # !
        third.Wait() if rank == 0 else third.Complete()
    if rank == last:
        win.Unlock(last)
    other.Unlock_all()


def a_thread_ends_it():
    win.Lock(rank)
    comm.Barrier()
    helper = threading.Thread(target=lambda: (keep_progressing(3.5), win.Unlock(rank)))
    helper.start()
    win.Lock(last - rank)
    win.Unlock(last - rank)
    helper.join()


third = osc_rdma.Win.Allocate(8, comm=comm)
if len(sys.argv) > 2:
    threading.Thread(target=lambda: (time.sleep(float(sys.argv[2])), os._exit(7)), daemon=True).start()
globals()[sys.argv[1]]()
comm.Barrier()
finish()
