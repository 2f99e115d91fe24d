"""A child forked inside an epoch gets errors. Its parent keeps the lock, and the window goes on working."""

import os

import numpy as np
from mpi4py import MPI
from support.reporting import finish
from support.windows import MAIN_FLAVORS, expose, locked

one = np.ones(1, "i8")


def refusals(w):
    calls = [(w.win.Accumulate, one, w.right, w.at(w.right)), (w.win.Unlock, w.right), (w.win.Lock, w.rank)]
    for call, *arguments in (*calls, (w.win.Free,)):
        try:
            call(*arguments)
            yield False
        except MPI.Exception as error:
            yield "fork" in str(error)


for flavor in MAIN_FLAVORS:
    with expose(flavor, np.zeros(1, "i8")) as w:
        with locked(w.win, w.right):
            w.win.Accumulate(one, w.right, w.at(w.right))
            if (child := os.fork()) == 0:
                os._exit(0 if all(refusals(w)) else 1)
            assert os.waitpid(child, 0)[1] == 0, f"a child could use a window of flavor {flavor}"
            w.win.Accumulate(one, w.right, w.at(w.right))
        assert w.settled()[0] == 2
finish()
