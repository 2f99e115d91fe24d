"""The target is stopped, so the origin copies all the chunks that it has offered. Then it holds the source no more."""

import os
import signal
import weakref

import numpy as np
from support.process import wait_until_stopped
from support.reporting import finish, report
from support.windows import WORLD, expose, locked

WORDS = 1 << 17

with expose("create", np.zeros(WORDS)) as w:
    target = WORLD.bcast(os.getpid(), root=1)
    if w.rank == 0 and "cma" not in w.transports:
        report("unavailable:", "cma is denied here")
    elif w.rank == 0:
        source = np.ones(WORDS)
        alive = weakref.ref(source)
        with locked(w.win, 1):
            w.win.Put(np.zeros(WORDS), 1)  # the first one asks the target a question
            w.win.Flush(1)
            os.kill(target, signal.SIGSTOP)
            wait_until_stopped(target)
            w.win.Put(source, 1)
        del source
        is_held = alive() is not None
        os.kill(target, signal.SIGCONT)
        assert not is_held
finish()
