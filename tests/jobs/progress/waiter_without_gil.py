"""One thread of rank 1 waits in a window call and another holds the GIL, until rank 0's put has been completed."""

import ctypes
import functools
import os
import threading

import numpy as np
from support.reporting import finish
from support.windows import WORLD, expose

holding_gil = ctypes.PyDLL(None)
readable, writable = os.pipe()
pid, descriptor = WORLD.bcast((os.getpid(), writable), root=1)
with expose("create", np.zeros(1)) as w, w.epoch():
    w.win.Set_num_notify(1)
    for turn in range(1, 6):
        if w.rank == 1:
            go = threading.Lock()
            go.acquire()
            read = functools.partial(holding_gil.read, readable, ctypes.create_string_buffer(1), 1)
            thread = threading.Thread(target=lambda go=go, read=read: (go.acquire(), read()))
            thread.start()
            # With no bytecode between these calls, the other thread gets the GIL from the wait and not before.
            steps = [(WORLD.Barrier,), (go.release,), (holding_gil.usleep, 20_000), (w.win.Wait_notify, 0, turn)]
            list(map(functools.partial.__call__, [functools.partial(*step) for step in steps]))
            thread.join()
        else:
            WORLD.Barrier()
            holding_gil.usleep(50_000)
            w.win.Put(np.ones(1), 1)
            w.win.Flush(1)
            with open(f"/proc/{pid}/fd/{descriptor}", "wb") as pipe:
                pipe.write(b"!")
            w.win.Put_notify(np.ones(1), 1)
            w.win.Flush(1)
finish()
