"""Rank 0 writes an element and rank 1 then reads it, ordered by a means that `--check` can't follow.

    unseen_order.py MEANS

Each means returns how to tell, and how to wait until told.
"""

import os
import socket
import sys
import tempfile
import time

from mpi4py import MPI
from support.reporting import finish

import osc_rdma

comm = MPI.COMM_WORLD


def wait_until(condition):
    while not condition():
        time.sleep(0.001)


def a_socket():
    if comm.rank == 0:
        with socket.create_server(("127.0.0.1", 0)) as server:
            comm.send(server.getsockname(), 1)
            connection = server.accept()[0]
    else:
        connection = socket.create_connection(comm.recv())
    return lambda: connection.send(b"!"), lambda: connection.recv(1)


def a_native_window():
    win = MPI.Win.Allocate(8, comm=comm)
    return win.Free, win.Free


def shared_zeros():
    flag = osc_rdma.shared_zeros(1)
    return lambda: flag.fill(1), lambda: wait_until(flag.any)


def an_early_method():
    return barrier, barrier


def a_log_file():
    descriptor, path = tempfile.mkstemp() if comm.rank == 0 else (None, None)
    path = comm.bcast(path)

    def has_line():
        with open(path) as log:
            return log.read()

    return lambda: os.write(descriptor, b"done\n"), lambda: (wait_until(has_line), os.unlink(path))


barrier = comm.Barrier if sys.argv[1] == "an_early_method" else None
with osc_rdma.GlobalArray(2) as array:
    tell, wait = globals()[sys.argv[1]]()
    if comm.rank == 0:
        array[0] = 5
        tell()
    else:
        wait()
        assert array[0] == 5
finish()
