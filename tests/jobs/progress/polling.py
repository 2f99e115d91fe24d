"""Rank 0 has a receive posted, and polls in every way there is. Rank 1 sets a flag once its blocking send is over."""

import contextlib
import sys
import threading
import time

import numpy as np
from mpi4py import MPI
from support.reporting import finish
from support.windows import WORLD, expose, group_of, locked

from osc_rdma import GlobalArray, Win, direct

message, word = np.zeros(1 << 17), np.zeros(1, "i8")
flags = Win.Allocate_shared(8, comm=WORLD)
sent = np.frombuffer(flags.Shared_query(0)[0], "i8")


def check(name, poll):
    for seconds in (0, 0.005):
        WORLD.Barrier()
        goal = sent[0] + 1
        request = WORLD.Irecv(message, 1) if WORLD.rank == 0 else MPI.REQUEST_NULL
        WORLD.Barrier()
        if WORLD.rank == 0:
            deadline = time.monotonic() + 20
            while sent[0] < goal:
                assert time.monotonic() < deadline, f"{name}, sleeping {seconds} s, gives no progress"
                poll()
                if seconds:
                    time.sleep(seconds)
            request.Wait()
            assert (message == goal).all()
        else:
            time.sleep(0.02)  # until rank 0 has left the barrier
            WORLD.Send(np.full_like(message, goal), 0)
            sent[0] = goal


def lock_and_unlock(win):
    with locked(win, 0):
        pass


if sys.argv[1] == "threads":
    threading.Thread(target=threading.Event().wait, daemon=True).start()

with expose("allocate", np.zeros(1, "i8")) as w:
    win = w.win
    win.Set_num_notify(1)
    with w.epoch():
        check("Flush", lambda: win.Flush(0))
        check("Flush_local_all", win.Flush_local_all)
        check("Sync", win.Sync)
        check("Rget", lambda: win.Rget(word, 0).Wait())
        check("Fetch_and_op", lambda: win.Fetch_and_op(word, word, 0, 0, MPI.NO_OP))
    check("Lock", lambda: lock_and_unlock(win))
    check("Get_notify_value", win.Get_notify_value)
    with group_of(WORLD, [w.right]) as peer:
        win.Post(peer)
        check("Test", win.Test)
        win.Start(peer)
        win.Complete()
        win.Wait()
with expose("allocate", np.zeros(1), MPI.COMM_SELF) as alone:
    check("Fence", alone.win.Fence)
with GlobalArray(2) as array:
    check("GlobalArray", lambda: array[0])
    check("GlobalArray.local", lambda: array.local[0])
with direct.Context() as context, contextlib.closing(context.expose(np.zeros(1, "i8"))) as exposure:
    check("direct.get", lambda: context.get(exposure.descriptor, word))
    check("direct.quiet", context.quiet)
flags.Free()
finish()
