"""Calls whose counts and bytes are known. Rank 0 makes the transfers, and waits for rank 1."""

import sys
import time

import numpy as np
from mpi4py import MPI

import osc_rdma
from osc_rdma import direct

comm = MPI.COMM_WORLD
rank = comm.rank
win = MPI.Win.Create(np.zeros(1000), 8, comm=comm)
win.Lock_all()
for turn in range(0 if rank else 200):
    win.Put(np.ones(2), 1, 2 * turn)  # put
    win.Flush(1)  # flush
win.Unlock_all()
time.sleep(0.3 * rank)
win.Free()  # free
with osc_rdma.GlobalArray(100) as array:
    if rank == 0:
        array[40:70] = 1  # slice
    array.sync()
    np.atleast_2d(array)  # numpy
with osc_rdma.GlobalArray(2) as array, osc_rdma.GlobalDict() as table:
    for turn in range(500 * (sys.argv[1:] == ["loops"])):
        array.accumulate(1 - rank, 1.0)  # lone
        table[turn] = rank  # key
        table.setdefault(turn)  # mixin
    with array.batch():
        for _ in range(500 * (sys.argv[1:] == ["loops"])):
            array.accumulate(1 - rank, 1.0)  # batched
osc_rdma.share({"table": np.ones(1000), "words": [f"{each:01000}" for each in range(100)]})  # share
with direct.Context() as context, context.expose(bytearray(64)) as exposure:
    theirs = comm.bcast(exposure.descriptor, 1)
    if rank == 0:
        context.get(theirs, bytearray(50))  # direct
    comm.Barrier()
if sys.argv[1:] == ["finalize"]:
    MPI.Finalize()
if sys.argv[1:] == ["fail"] and rank:
    raise RuntimeError("as asked")
