"""MPICH crashes now and then if two threads begin operations on one native window at once."""

import threading

import numpy as np
import pytest
from mpi4py import MPI

from osc_rdma._transports.mpi.serial import SerialWin


@pytest.mark.skipif(MPI.Query_thread() < MPI.THREAD_MULTIPLE, reason="this MPI does not support threads")
def test_a_thread_begins_no_operation_in_the_midst_of_anothers():
    window, events = SerialWin.Allocate(16, comm=MPI.COMM_SELF), []

    def put():
        window.Put(np.ones(1), 0, 8)
        events.append("second")

    class Displacement:
        def __index__(self):
            other.start()
            other.join(0.05)
            events.append("first")
            return 0

    other = threading.Thread(target=put)
    window.Lock_all()
    window.Put(np.ones(1), 0, (Displacement(), 1, MPI.DOUBLE))
    other.join()
    window.Unlock_all()
    window.Free()
    assert events == ["first", "second"]
