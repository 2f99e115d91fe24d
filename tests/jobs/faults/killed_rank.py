"""The last rank is killed while the others wait for it. Each of them must get an error that names it.

A survivor that has its error stays alive until all have theirs, so none can learn of the death from another's end.
"""

import os
import signal
import sys
import threading
import time

import numpy as np
from mpi4py import MPI
from support.reporting import abort, report
from support.windows import WORLD, fails_with, group_of, transports_of

from osc_rdma import Win
from osc_rdma._system.errors import PEER_LOST

VICTIM = WORLD.size - 1
LIFETIME = 0.2  # seconds, in which the ranks reach their waits
ONE = np.ones(1)


def fences():
    """The first may succeed on some ranks if the victim has arrived at it."""
    win.Fence()
    win.Fence()


def late_fences():
    if WORLD.rank == 0:
        time.sleep(2 * LIFETIME)
    fences()


def flushes():
    win.Lock(VICTIM, MPI.LOCK_SHARED)
    while True:
        win.Accumulate(ONE, VICTIM)
        win.Flush(VICTIM)


def access(ranks):
    with group_of(WORLD, ranks) as targets:
        win.Start(targets)
    for rank in ranks:
        win.Put(ONE, rank)
    win.Complete()


def exposure(ranks):
    with group_of(WORLD, ranks) as origins:
        win.Post(origins)
    win.Wait()


def nothing():
    pass


# What the victim does first, what it is killed in, and what the survivors do.
SCENARIOS = {
    "before_fence": (nothing, nothing, lambda: win.Fence()),
    "inside_fence": (nothing, lambda: win.Fence(), late_fences),
    "holding_lock": (lambda: win.Lock(0), nothing, lambda: win.Lock(0)),
    "amid_flushes": (nothing, nothing, flushes),
    "before_post": (nothing, nothing, lambda: access([VICTIM])),
    "before_complete": (nothing, nothing, lambda: exposure([VICTIM])),
}

prepare, last_call, wait = SCENARIOS[sys.argv[1]]
survivors = WORLD.Split(WORLD.rank == VICTIM)
win = Win.Create(np.zeros(1), comm=WORLD)
report("transports:", " ".join(transports_of(win)))
if WORLD.rank == VICTIM:
    prepare()
    WORLD.Barrier()
    threading.Timer(LIFETIME, os.kill, (os.getpid(), signal.SIGKILL)).start()
    last_call()
    signal.pause()
WORLD.Barrier()
with fails_with(PEER_LOST, f"rank {VICTIM} is lost"):
    wait()
report("named by:", WORLD.rank)
all_named = survivors.Ibarrier()
while not all_named.Test():
    time.sleep(0.005)
abort()
