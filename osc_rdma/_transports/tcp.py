"""`tcp`: the messages of `fifo` over sockets, served by the target's agent.

Each direction between two processes has its own connections, one a lane, which the origin opens on first use. So two
ranks that dial each other at once have nothing to settle, and a reply goes straight to the thread that waits for it.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import ipaddress
import os
import socket
import threading
from typing import NamedTuple

from mpi4py import MPI

from osc_rdma._system import settings, wait
from osc_rdma._system.errors import Error, is_shortage, lost
from osc_rdma._transports import dialer, fifo, interfaces
from osc_rdma._transports.base import Transport
from osc_rdma._transports.endpoint import Endpoint
from osc_rdma._transports.messages import agent, sockets
from osc_rdma._transports.messages.link import Link
from osc_rdma._transports.messages.messenger import Messenger
from osc_rdma._transports.team import Team, agree

_LANES = 2
_PROBED_HOSTS, _PROBE_SECONDS = 3, 3.0
_LOOPBACK = ipaddress.ip_interface("127.0.0.1/8")


class Contact(NamedTuple):
    """How to reach a process. It travels through MPI only."""

    addresses: list[interfaces.Interface]
    port: int
    secret: bytes


class Tcp(Transport):
    name = "tcp"
    priority = 30

    @classmethod
    def _set_up(cls, team: Team) -> str | None:
        contacts = agree(team.comm, functools.partial(_listen, team))
        for rank, contact in enumerate(contacts):
            if isinstance(contact, str):
                return f"rank {rank} cannot listen: {contact}"
        team.cache[Tcp] = contacts
        reason = next(filter(None, agree(team.comm, functools.partial(_probe, team))), None)
        if not reason:
            team.check_remote = functools.partial(_check, team)
        return reason


class _Connection:
    """One lane to one process, for all windows."""

    def __init__(self) -> None:
        self.dialer: dialer.Dialer | None = None
        self.link: Link | None = None
        self.failure = ""


_lock = threading.RLock()
_listeners: dict[bool, Contact] = {}  # by whether other hosts can reach them
_connections: dict[tuple[int, int], _Connection] = {}  # by the process's nonce and the lane


def endpoint(team: Team, rank: int) -> Endpoint:
    return Messenger(Tcp.name, rank, team, functools.partial(link, team, rank), _LANES)


def link(team: Team, rank: int, lane: int) -> Link:
    return wait.until(functools.partial(_poll, team, rank, lane, settings.timeout(), True), team, rank)


def _poll(team: Team, rank: int, lane: int, seconds: float, patient: bool) -> Link | None:
    """Move the connection along, and return its link once there is one."""
    with _lock:
        connection = _connections.setdefault((team.cards[rank].nonce, lane), _Connection())
        if connection.failure:
            raise lost(rank, connection.failure)
        if connection.link:
            return connection.link
        contact: Contact = team.cache[Tcp][rank]
        if not connection.dialer:
            addresses = interfaces.candidates(contact.addresses, team.cache[Tcp][team.rank].addresses)
            connection.dialer = dialer.Dialer(addresses, contact.port, contact.secret, seconds, patient)
        try:
            proven = connection.dialer.poll()
        except ConnectionError as error:
            connection.dialer, connection.failure = None, str(error) if patient else ""
            raise lost(rank, str(error)) from None
        if proven:
            connection.link = Link.over_socket(proven.detach())
        return connection.link


def _check(team: Team, rank: int) -> None:
    """Raise if a connection to `rank` is broken. Without one, begin to make one: that fails if the rank is dead."""
    if not team.is_near(rank):
        with contextlib.suppress(OSError):  # no descriptor to look with
            _poll(team, rank, 0, settings.timeout(), True)
    for lane in range(_LANES):
        connection = _connections.get((team.cards[rank].nonce, lane))
        if connection and connection.link:
            if dialer.is_silent(connection.link.descriptor):
                connection.link.fail(errno.ETIMEDOUT)
            if reason := connection.link.failure():
                raise lost(rank, reason)


def _probe(team: Team) -> str | None:
    """The first rank of each host connects to the first ranks of a few other hosts."""
    firsts = sorted({host: rank for rank, host in reversed(list(enumerate(team.hosts)))}.values())
    if team.rank not in firsts:
        return None
    position = firsts.index(team.rank)
    others = (firsts[position + 1 :] + firsts[:position])[:_PROBED_HOSTS]
    try:
        wait.until(lambda: all([_poll(team, rank, 0, _PROBE_SECONDS, False) for rank in others]), wait.Watch())  # noqa: C419
    except Error as error:
        return f"from rank {team.rank}, {str(error).replace(' is lost', ' is out of reach')}"
    return None


def _listen(team: Team) -> Contact | str:
    """Open this process's port, unless it is open, or say why that is impossible."""
    settings.timeout()
    with _lock:
        if team.spans_hosts not in _listeners:
            fifo.start_agent(team)
            try:
                _listeners[team.spans_hosts] = _open_port(team.spans_hosts)
            except OSError as error:
                if is_shortage(error):
                    raise
                return error.strerror or str(error)
        return _listeners[team.spans_hosts]


def _open_port(public: bool) -> Contact:
    names = settings.tcp_interfaces()
    addresses = interfaces.addresses(names) if public else [_LOOPBACK]
    if names and not addresses:
        valid = ", ".join(name for _, name in socket.if_nameindex())
        raise Error(MPI.ERR_INFO_VALUE, f"OSC_RDMA_TCP_INTERFACE names no interface with an address; there are {valid}")
    ports = settings.tcp_ports()
    # Chosen interfaces are the only ones that listen. Otherwise one socket listens on all.
    hosts = [str(each.ip) for each in addresses] if names or not public else [""]
    for port in ports:
        try:
            with contextlib.ExitStack() as stack:
                opened = []
                for host in hosts:
                    opened.append(stack.enter_context(_bind(host, port)))
                    port = opened[0].getsockname()[1]
                for listener in opened:
                    sockets.listen(listener.detach(), _secret())
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            agent.rouse()
            return Contact(addresses, port, _secret())
    raise OSError(errno.EADDRINUSE, f"ports {ports[0]} to {ports[-1]} are all in use")


def _bind(host: str, port: int) -> socket.socket:
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both)
    dialer.configure(listener)
    return listener


@functools.cache
def _secret() -> bytes:
    """Each process has its own, so a proof also shows that the connection reached the process that was meant."""
    return os.urandom(16)
