"""The example plug-in hangs up on a process outside its window, and on an access that no key opens."""

import mmap

import numpy as np
import pytest
from mpi4py import MPI
from osc_rdma_unix import Unix
from support.reporting import report

WORLD, PAGE = MPI.COMM_WORLD, mmap.PAGESIZE
words = np.frombuffer(mmap.mmap(-1, 2 * PAGE), "i8")
address = words.ctypes.data

alone = Unix(MPI.COMM_SELF)
key = alone.register(address, PAGE)
alone.connect(0)
assert alone.fetch_add(0, address, key, 1) == 0

name, their_address, their_key = WORLD.allgather((alone.names[0], address, key))[1 - WORLD.rank]
alone.names = [name]
alone.connect(0)
with pytest.raises(ConnectionError):
    alone.fetch_add(0, their_address, their_key, 1)
WORLD.Barrier()
alone.close()

for offset, wrong in ((PAGE, 0), (PAGE - 4, 0), (0, 1)):
    transport = Unix(MPI.COMM_SELF)
    key = transport.register(address, PAGE)
    transport.connect(0)
    with pytest.raises(ConnectionError):
        transport.fetch_add(0, address + offset, key + wrong, -1)
    transport.close()
assert words[0] == 1 and not words[1:].any()
report("guards held")
