"""Our requests in each of mpi4py's calls: beside null ones, in any sequence, and when their transfer fails."""

import collections
import functools
import os
import signal
import threading

import numpy as np
import pytest
from mpi4py import MPI
from support.interrupt import stopped
from support.regions import GONE, detach_second, two_regions, visit_both
from support.reporting import finish
from support.windows import WORLD, expose, fails_with

Request = MPI.Request


def repeated(call):
    def complete(requests):
        while any(requests):
            call(requests)

    return complete


def by_status(requests):
    while not all(each.Get_status() for each in requests):
        pass
    Request.Waitall(requests)


NAMES = "Waitall", "Waitany", "Waitsome", "Testall", "Testany", "Testsome"
CALLS = [repeated(getattr(Request, name)) for name in (*NAMES, *map(str.lower, NAMES))]
CALLS += [
    repeated(lambda requests, name=name: [getattr(each, name)() for each in requests]) for name in ("Wait", "Test")
]
CALLS += [lambda requests: Request.Waitall(requests, []), by_status]
CALLS += [functools.partial(Request.Waitall.__wrapped__, Request)]  # as C code would call it
SEQUENCES = [
    list,
    collections.deque,
    lambda pair: np.array(pair, object),
    lambda pair: [Request(each) for each in pair],
]


def beside_null():
    got = np.zeros(1)
    with expose("create", np.full(1, 7.0)) as w, w.epoch():
        w.win.Rget(got, 1).Wait()  # connects
        pid = WORLD.allgather(os.getpid())[1]
        for complete in CALLS if w.rank == 0 else ():
            for sequence in SEQUENCES:
                with stopped(pid):
                    got[:] = 0
                    requests = sequence([Request(), w.win.Rget(got, 1)])
                    (timer := threading.Timer(0.005, os.kill, (pid, signal.SIGCONT))).start()
                    complete(requests)
                    assert got == 7 and not any(requests)
                    timer.join()
        WORLD.Barrier()


def let_go():
    """A request that is cancelled or freed ends as any other, and its handle serves no later one."""
    got = np.zeros((3, 1))
    with expose("create", np.full(1, 7.0)) as w, w.epoch():
        for _ in range(20):
            got[:] = 0
            cancelled, freed = w.win.Rget(got[0], w.right), w.win.Rget(got[1], w.right)
            if type(cancelled) is not Request:  # an MPI may refuse these calls on one that is finished on return
                cancelled.Cancel()
            freed.Free()
            Request.Waitall([cancelled, freed])
            Request.Waitall([w.win.Rget(got[2], w.right)])
            w.win.Flush(w.right)
            assert (got == 7).all()


def failure(begin, end):
    with two_regions() as w:
        with w.epoch():
            visit_both(w)
            detach_second(w)
            begin(w, w.win.Rget(np.zeros(1, "i8"), w.right, w.at(w.right, GONE)))
            end(w)
        WORLD.Barrier()


def raised_by(complete):
    def begin(w, request):
        with pytest.raises(MPI.Exception):
            complete([Request(), request])

    return begin


def flush_fails(flush):
    def end(w):
        with fails_with(MPI.ERR_RMA_RANGE, "no longer attached"):
            flush(w)

    return end


def fence_fails_on_all():
    with two_regions() as w:
        with w.epoch():
            visit_both(w)
        detach_second(w)
        w.win.Fence()
        if w.rank == 0:
            w.win.Rget(np.zeros(1, "i8"), w.right, w.at(w.right, GONE))
        with fails_with(MPI.ERR_RMA_SYNC if w.rank else MPI.ERR_RMA_RANGE):
            w.win.Fence()
        w.win.Fence(MPI.MODE_NOSUCCEED)


beside_null()
let_go()
for complete in CALLS:
    failure(raised_by(complete), lambda w: w.win.Flush_all())
for flush in (lambda w: w.win.Flush(w.right), lambda w: w.win.Flush_local_all()):
    failure(lambda w, request: None, flush_fails(flush))
    failure(lambda w, request: request.Free(), flush_fails(flush))
fence_fails_on_all()
finish()
