"""The C interface, through an extension that is built as a user's would be."""

import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI
from support.arrays import is_slow
from support.extension import INCLUDES
from support.windows import WORLD, expose, fails_with

import osc_rdma

RIGHT = (WORLD.rank + 1) % WORLD.size


@pytest.mark.parametrize("language", [["-xc", "-std=c99"], ["-xc++"]], ids=["C", "C++"])
def test_the_header_stands_alone(language):
    header = Path(osc_rdma.get_include(), "osc_rdma.h")
    subprocess.run(["cc", *language, "-fsyntax-only", "-Wall", "-Wextra", "-Werror", *INCLUDES, header], check=True)


@pytest.mark.parametrize("flavor", ["allocate", "create"])
def test_every_function_of_the_table(caller, flavor):
    with expose(flavor, np.zeros(4, "i8")) as w:
        w.win.Set_num_notify(2)
        assert caller.every_call(w.win, RIGHT) == [12, 13, 13, 22, 1, 1, 0, 1]
        assert w.settled().tolist() == [12, 11, 22, 10]


@pytest.mark.parametrize("flavor", ["allocate", "create"])
def test_eight_threads_keep_exact_totals(caller, flavor):
    turns = WORLD.size * (20 if is_slow() else 20_000)
    with expose(flavor, np.zeros(1)) as w:
        w.win.Lock_all()
        caller.count_in_threads(w.win, WORLD.size, turns)
        w.win.Unlock_all()
        assert w.settled()[0] == turns


@pytest.mark.parametrize(
    ("options", "error_class"),
    [
        ({"disp": 1}, MPI.ERR_RMA_RANGE),
        ({"count": -1}, MPI.ERR_COUNT),
        ({"type": 13}, MPI.ERR_TYPE),
        ({"op": -1}, MPI.ERR_OP),
        ({"op": 11}, MPI.ERR_OP),
        ({"type": 9, "op": 4}, MPI.ERR_OP),
    ],
    ids=str,
)
def test_a_mistake_is_a_status_and_then_the_releases_exception(caller, options, error_class):
    statuses = []
    with expose("allocate", np.zeros(1, "i8")) as w:
        w.win.Lock_all()
        with fails_with(error_class):
            caller.accumulate(w.win, statuses, **options)
        w.win.Unlock_all()
        assert (statuses, w.settled()[0]) == ([error_class] * 2, 0)


def test_a_null_buffer_and_a_foreign_window_are_refused(caller):
    with expose("allocate", np.zeros(1, "i8")) as w:
        w.win.Lock_all()
        with pytest.raises(ValueError, match="null"):
            caller.accumulate(w.win, [], is_null=True)
        w.win.Unlock_all()
    with pytest.raises(TypeError, match=r"needs an osc_rdma\.Win"):
        caller.accumulate(None, [])


def test_a_handle_may_outlive_its_window(caller):
    win = osc_rdma.Win.Allocate(8 << 20, comm=WORLD)
    win.Fence()
    win.Put(bytes(8), 0)
    with fails_with(MPI.ERR_WIN):
        caller.accumulate(win, [], first=lambda: (win.Fence(), win.Free()))


def test_a_polling_loop_lets_mpi_deliver_and_can_be_interrupted(caller):
    def time_out(*_):
        raise TimeoutError

    with expose("allocate", np.zeros(1, "i8")) as w:
        w.win.Lock_all()
        usual = signal.signal(signal.SIGALRM, time_out)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(TimeoutError):
            caller.poll(w.win, w.rank)
        signal.signal(signal.SIGALRM, usual)
        WORLD.Barrier()
        if w.rank == 0 and w.size > 1:
            request = WORLD.Irecv(np.empty(1 << 20), 1)
            caller.poll(w.win, 0)
            request.Wait()
        elif w.rank == 1:
            WORLD.Ssend(np.zeros(1 << 20), 0)
            w.win.Put(np.ones(1, "i8"), 0)
        w.win.Unlock_all()
