"""Our `Waitall` and `waitall`, beside mpi4py's own."""

import contextlib
import functools
import inspect
import os
import signal
import threading
import time
from collections import deque

import numpy as np
import pytest
from mpi4py import MPI
from support.interrupt import assert_interruptible, stopped
from support.process import MIB
from support.regions import GONE, detach_second, two_regions, visit_both
from support.scenarios import play
from support.windows import WORLD, expose

from osc_rdma._window.requests import request_thread

native_waitall = functools.partial(MPI.Request.Waitall.__wrapped__, MPI.Request)


class Derived(MPI.Request):
    pass


@contextlib.contextmanager
def gets(count):
    """Collective: a call that begins `count` gets from rank 1, a check of their results, and that rank's pid."""
    got = np.zeros((count, 1), "i8")

    def begin():
        got[:] = -1
        return [w.win.Rget(word, 1, w.at(1, index)) for index, word in enumerate(got)]

    def check():
        assert got.ravel().tolist() == list(range(count))

    with expose("create", np.arange(count)) as w, w.epoch():
        native_waitall(begin())  # connects
        pid = WORLD.allgather(os.getpid())[1]
        yield begin, check, pid
        WORLD.Barrier()


def described(statuses):
    return [(each.source, each.tag, each.Get_count(), each.Is_cancelled()) for each in statuses]


def results():
    assert list(inspect.signature(MPI.Request.Waitall).parameters) == ["requests", "statuses"]
    peer = 1 - WORLD.rank
    with gets(300) as (begin, check, _):  # more than there are spares
        for cls in (MPI.Request, MPI.Prequest, MPI.Grequest, Derived):
            for container in (list, tuple, deque):
                requests = container(begin())
                assert cls.Waitall(requests) is True
                check()
                assert all(request == MPI.REQUEST_NULL for request in requests)
                assert cls.Waitall(requests=requests) is True
        assert MPI.Request.waitall(begin()) == [None] * 300
        check()
        assert MPI.Request.waitall([*begin(), WORLD.irecv(source=peer), WORLD.isend("a", peer)])[300:] == ["a", None]
        check()
        outcomes = []
        for wait in (native_waitall, MPI.Request.Waitall):
            message = WORLD.Irecv(np.zeros(3), peer, 7)
            WORLD.Send(np.ones(2), peer, 7)
            wait([*begin(), message], statuses := [])
            check()
            outcomes.append(described(statuses))
        defined = slice(-1 if os.environ["OSC_RDMA_TRANSPORTS"] == "mpi" else 0, None)  # MPI's own have no status
        assert outcomes[0][defined] == outcomes[1][defined]
        assert outcomes[1][-1] == (peer, 7, 16, False)


def without_the_thread():
    """The thread stands still. Later it completes, for another call, requests that `Waitall` has used before."""
    may_run, run = threading.Event(), request_thread.run
    request_thread.run = lambda: may_run.wait() and run()
    got = np.zeros((8, 1), "i8")
    with expose("create", np.arange(8)) as w, w.epoch():
        for wait in (MPI.Request.Waitall, MPI.Request.waitall, lambda requests: MPI.Request.Waitall(requests, [])) * 2:
            got[:] = -1
            wait([w.win.Rget(word, w.right, w.at(w.right, index)) for index, word in enumerate(got)])
            assert got.ravel().tolist() == list(range(8))
        MPI.Request.Waitall(old := [w.win.Rget(word, w.right) for word in got])
        new = [w.win.Rget(word, w.right, w.at(w.right, 5)) for word in got]
        assert MPI.Request.Testall(old)
        assert not MPI.Request.Testany(new)[1]
        may_run.set()
        native_waitall(new)
        assert (got == 5).all()


def refused():
    classes = []
    for wait in (native_waitall, MPI.Request.Waitall):
        with two_regions() as w, w.epoch():
            visit_both(w)
            detach_second(w)
            got, places = np.full((3, 1), -1), [w.at(w.right, index) for index in (0, 1, GONE)]
            with pytest.raises(MPI.Exception) as failure:
                wait([w.win.Rget(word, w.right, place) for word, place in zip(got, places, strict=True)])
            classes.append(failure.value.Get_error_class())
            assert got.ravel().tolist() == [0, 1, -1]
    assert classes[0] == classes[1]


def interrupted():
    with gets(3) as (begin, check, pid):
        if WORLD.rank == 0:
            with stopped(pid):
                assert_interruptible(MPI.Request.Waitall, requests := begin())
                assert all(requests)
            while not MPI.Request.Testall(requests):
                time.sleep(0.001)
            check()


def bad_arguments():
    with gets(3) as (begin, check, pid):
        if WORLD.rank == 0:
            with stopped(pid):
                requests = begin()
                for arguments in ([], [None], [[*requests, 5]], [iter(requests)]):
                    with pytest.raises(TypeError):
                        MPI.Request.Waitall(*arguments)
                assert MPI.Request.Waitall([])
            MPI.Request.Waitall(requests)
            check()


def beside_null():
    """MPICH aborts on a null request beside an unfinished generalized one, ours or the program's."""
    with gets(3) as (begin, check, pid):
        if WORLD.rank == 0:
            with stopped(pid):
                threading.Timer(0.1, os.kill, (pid, signal.SIGCONT)).start()
                MPI.Request.Waitall([MPI.Request(), *begin()])
            check()
            own = MPI.Grequest.Start()
            threading.Timer(0.1, own.Complete).start()
            MPI.Request.Waitall([*begin(), MPI.Request(own)])
            check()


def behind_a_message():
    """Rank 1 goes on only when rank 2 has exchanged large messages with rank 0, which must call MPI for that."""
    message = np.zeros(MIB)
    for wait in (MPI.Request.Waitall, native_waitall, lambda requests: [MPI.Request.Wait(each) for each in requests]):
        with gets(3) as (begin, check, pid):
            if WORLD.rank == 0:
                WORLD.recv(source=2)  # which has needed rank 1 until now, to end a collective
                message[:] = 0
                with stopped(pid):
                    wait([*begin(), WORLD.Isend(np.ones(MIB), 2), WORLD.Irecv(message, 2)])
                check()
                assert (message == 1).all()
            elif WORLD.rank == 2:
                WORLD.send(None, 0)
                WORLD.Recv(message, 0)
                WORLD.Ssend(message, 0)
                os.kill(pid, signal.SIGCONT)


play(results, without_the_thread, refused, interrupted, bad_arguments, beside_null, behind_a_message)
