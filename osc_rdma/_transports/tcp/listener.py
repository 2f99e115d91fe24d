"""This process's port."""

from __future__ import annotations

import contextlib
import errno
import functools
import ipaddress
import os
import socket
from typing import NamedTuple

from mpi4py import MPI

from osc_rdma._system import settings
from osc_rdma._system.errors import Error
from osc_rdma._transports.messages import agent, sockets
from osc_rdma._transports.tcp import dialer, interfaces

_LOOPBACK = ipaddress.ip_interface("127.0.0.1/8")
_ANY_PORT = range(1)
_DRAWS = 100  # the kernel draws a port that is free on the first address, and it may be in use on another
# Each process has its own, so a proof also shows that the connection reached the process that was meant.
_SECRET = os.urandom(16)


class Contact(NamedTuple):
    """How to reach a process. It travels through MPI only."""

    addresses: list[interfaces.Interface]
    port: int
    secret: bytes


@functools.cache
def open_port(public: bool) -> Contact:
    """`public`: other hosts can reach it. The agent must be running."""
    names = settings.tcp_interfaces()
    addresses = interfaces.addresses(names) if public else [_LOOPBACK]
    if names and not addresses:
        valid = ", ".join(name for _, name in socket.if_nameindex())
        raise Error(MPI.ERR_INFO_VALUE, f"OSC_RDMA_TCP_INTERFACE names no interface with an address; there are {valid}")
    ports = settings.tcp_ports()
    # Chosen interfaces are the only ones that listen. Otherwise one socket listens on all.
    hosts = {str(each.ip) for each in addresses} if names or not public else {""}
    for port in [0] * _DRAWS if ports == _ANY_PORT else ports:
        try:
            with contextlib.ExitStack() as stack:
                opened = []
                for host in hosts:
                    opened.append(stack.enter_context(_bind(host, port)))
                    port = opened[0].getsockname()[1]
                for listener in opened:
                    sockets.listen(listener.fileno(), _SECRET)
                    listener.detach()
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            agent.interrupt_sleep()
            return Contact(addresses, port, _SECRET)
    tried = f"{_DRAWS} ports of the kernel's choice" if ports == _ANY_PORT else f"ports {ports[0]} to {ports[-1]}"
    raise OSError(errno.EADDRINUSE, f"{tried} are all in use")


def _bind(host: str, port: int) -> socket.socket:
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both)
    dialer.configure(listener)
    return listener
