"""On two test hosts, rank 1 takes eth1 down. Each scenario is what rank 0 does meanwhile; it must end in an error."""

import os
import subprocess
import time

import numpy as np
from mpi4py import MPI
from support.scenarios import play
from support.windows import WORLD, fails_with

from osc_rdma import Win
from osc_rdma._system.errors import PEER_LOST

TIMEOUT = float(os.environ["OSC_RDMA_TIMEOUT"])
os.environ.pop("FI_TCP_IFACE", None)  # it has kept the MPI on eth0, and would keep `ofi` there too
data = np.zeros(1 << 20)
win = Win.Create(data.copy(), comm=WORLD)


def break_link_during(action):
    WORLD.Barrier()
    if WORLD.rank == 1:
        time.sleep(0.2)
        subprocess.run(["ip", "link", "set", "eth1", "down"], check=True)
        broken, request = time.monotonic(), WORLD.irecv(source=0)
        while not request.test()[0]:
            time.sleep(0.01)
        assert time.monotonic() - broken < TIMEOUT + 2.5
    else:
        with fails_with(PEER_LOST, "rank 1"):
            action()
        WORLD.send(None, 1)


def idle():
    def resume():
        time.sleep(0.5 * TIMEOUT)
        win.Lock(1, MPI.LOCK_SHARED)

    break_link_during(resume)


def sending():
    def send():
        win.Lock(1, MPI.LOCK_SHARED)
        while True:
            win.Put(data, 1)

    break_link_during(send)


def fence():
    break_link_during(win.Fence)


def lock():
    """Rank 0 waits on its own memory, and doesn't know for whom."""
    if WORLD.rank == 1:
        win.Lock(0)
    break_link_during(lambda: win.Lock(0))


play(idle, sending, fence, lock)
