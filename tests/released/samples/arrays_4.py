import numpy as np
from mpi4py import MPI

from osc_rdma import direct

comm = MPI.COMM_WORLD
inbox, senders = np.zeros(4), []
with direct.Context(comm) as context:
    with context.expose(inbox, on_filled=lambda rank, offset, nbytes: senders.append(rank)) as exposure:
        descriptors = comm.allgather(exposure.descriptor)
        context.put(descriptors[comm.rank - 1], np.ones(4))
        comm.Barrier()
assert inbox.all() and senders == [(comm.rank + 1) % comm.size]
