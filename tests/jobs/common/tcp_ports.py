"""Reports the ports that the first window opens, or why it is refused.

With `apart`, each rank is on its own host. With `contested`, the host has two addresses, and the first ports that the
kernel draws for one are in use on the other.
"""

import contextlib
import ipaddress
import socket
import sys

import numpy as np
from mpi4py import MPI
from support import network
from support.reporting import finish, report
from support.windows import WORLD, expose

from osc_rdma._transports.tcp import interfaces

ADDRESSES = {"127.0.0.1", "127.0.0.2"}
create_server, rivals = socket.create_server, []


def create_contested_server(address, **options):
    listener = create_server(address, **options)
    if address[1] == 0 and len(rivals) < 3:
        rivals.append(socket.socket())
        with contextlib.suppress(OSError):  # in use already
            rivals[-1].bind(((ADDRESSES - {address[0]}).pop(), listener.getsockname()[1]))
    return listener


if "apart" in sys.argv:
    network.pretend_hosts(1)
if "contested" in sys.argv:
    interfaces.addresses = lambda names: [ipaddress.ip_interface(f"{address}/8") for address in ADDRESSES]
    socket.create_server = create_contested_server
WORLD.Dup().allgather(None)  # whatever MPI opens for itself is open now
before = network.listeners()
try:
    with expose("create", np.zeros(1)) as w:
        with w.epoch():
            w.win.Accumulate(np.ones(1), w.right)
        assert w.settled()[0] == 1
        for address, port in network.listeners() - before:
            report("listening:", f"{address} {port}")
except MPI.Exception as error:
    report("refused:", error)
finish()
