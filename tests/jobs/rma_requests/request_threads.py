"""Two threads make the process's first unfinished requests at once. One thread must come to drive both."""

import threading

import numpy as np
from support.reporting import finish
from support.windows import WORLD, expose

both, make_thread = threading.Barrier(2), threading.Thread.__init__


def meet_while_making(thread, *args, **kwargs):
    make_thread(thread, *args, **kwargs)
    if thread.name == "osc_rdma requests":
        both.wait(10)


with expose("create", np.ones(1)) as w, w.epoch():
    got = np.zeros((2, 1))
    w.win.Get(got[0], w.right)  # connects
    w.win.Flush(w.right)
    threading.Thread.__init__ = meet_while_making
    callers = [threading.Thread(target=lambda word=word: w.win.Rget(word, w.right).Wait()) for word in got]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert got.all()
    assert sum(thread.name == "osc_rdma requests" for thread in threading.enumerate()) <= 1
    WORLD.Barrier()
finish()
