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
import time
import weakref
from array import array
from typing import NamedTuple

from mpi4py import MPI

from osc_rdma._system import settings, wait
from osc_rdma._system.errors import Error, is_shortage, lost
from osc_rdma._team.agreement import agree, first_given, gather, gather_values
from osc_rdma._team.team import Team
from osc_rdma._transports import fifo
from osc_rdma._transports.base import Transport
from osc_rdma._transports.endpoint import Endpoint
from osc_rdma._transports.messages import agent, sockets
from osc_rdma._transports.messages.link import Link
from osc_rdma._transports.messages.messenger import Messenger
from osc_rdma._transports.tcp import dialer, interfaces

LANES = 2
_PROBED_HOSTS, _PROBE_SECONDS = 3, 3.0
_LOOPBACK = ipaddress.ip_interface("127.0.0.1/8")


class Contact(NamedTuple):
    """How to reach a process. It travels through MPI only."""

    addresses: list[interfaces.Interface]
    port: int
    secret: bytes


class Contacts:
    """Those of a team, packed. The ranks of a host share one list of addresses."""

    def __init__(self, comm: MPI.Intracomm, own: Contact) -> None:
        """Collective."""
        self._addresses = gather_values(comm, own.addresses)
        self._rows = gather(comm, [own.port, *array("q", own.secret)])

    def __getitem__(self, rank: int) -> Contact:
        addresses, row = self._addresses[rank], self._rows[3 * rank : 3 * rank + 3]
        return Contact(addresses, row[0], row[1:].tobytes())


class Tcp(Transport):
    name = "tcp"
    priority = 30

    @classmethod
    def _set_up(cls, team: Team) -> str | None:
        contact = agree(team.comm, functools.partial(_listen, team))
        if refusal := first_given(team.comm, contact if isinstance(contact, str) else None):
            return f"rank {refusal[0]} cannot listen: {refusal[1]}"
        assert isinstance(contact, Contact)
        team.cache[Tcp] = Contacts(team.comm, contact)
        if failure := first_given(team.comm, agree(team.comm, functools.partial(_probe, team))):
            return failure[1]
        team.check_remote = functools.partial(_check, team)
        return None


class _Route:
    """The lanes to one process, for all windows. If one breaks, the process is lost for good."""

    def __init__(self) -> None:
        self.dialers: dict[int, dialer.Dialer] = {}
        self.links: dict[int, Link] = {}
        self.failure: str | None = None
        _routes.add(self)

    def dial(self, team: Team, rank: int, lane: int) -> Link | None:
        """Move the lane's connection along, and return its link once there is one."""
        if lane in self.links:
            return self.links[lane]
        # Out of the table while it runs, so that the call after any exception starts afresh.
        calling = self.dialers.pop(lane, None) or _dialer(team, rank)
        try:
            proven = calling.poll()
        except BaseException:
            calling.close()
            raise
        if not proven:
            self.dialers[lane] = calling
            return None
        self.links[lane] = Link.over_socket(proven.detach())
        return self.links[lane]

    def find_break(self) -> str | None:
        for each in self.links.values():
            with dialer.borrowed(each.descriptor) as connection:
                if dialer.is_silent(connection):
                    each.fail(errno.ETIMEDOUT)
            if reason := each.failure():
                return reason
        return None

    def stop_dialing(self) -> None:
        while self.dialers:
            self.dialers.popitem()[1].close()

    def give_up(self, reason: str) -> None:
        """The peer learns of it too, if it can: it may be waiting for what will now never be sent."""
        self.failure = reason
        self.stop_dialing()
        for each in self.links.values():
            each.fail(errno.ECONNABORTED)
            with dialer.borrowed(each.descriptor) as connection, contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


_lock = threading.RLock()
_listeners: dict[bool, Contact] = {}  # by whether other hosts can reach them
_routes: weakref.WeakSet[_Route] = weakref.WeakSet()


def endpoint(team: Team, rank: int) -> Endpoint:
    return Messenger(Tcp.name, rank, team, functools.partial(link, team, rank), LANES)


def link(team: Team, rank: int, lane: int) -> Link:
    try:
        return wait.until(functools.partial(_poll, team, rank, lane), team, rank)
    except (OSError, MemoryError) as error:  # a shortage at either end, which may pass
        raise team.unreachable(rank, error) from None


def _route(team: Team, rank: int) -> _Route:
    connections = team.process(rank).connections
    route: _Route = connections.get(Tcp.name) or connections.setdefault(Tcp.name, _Route())
    return route


def _name(team: Team, rank: int) -> int:
    """What a process calls itself when it dials."""
    return team.nonces[rank] % (1 << 64)


def _dialer(team: Team, rank: int) -> dialer.Dialer:
    theirs, ours = team.cache[Tcp][rank], team.cache[Tcp][team.rank]
    call = dialer.Call(theirs.port, theirs.secret, _name(team, team.rank))
    return dialer.Dialer(interfaces.candidates(theirs.addresses, ours.addresses), call)


def _poll(team: Team, rank: int, lane: int) -> Link | None:
    with _lock:
        route = _route(team, rank)
        if not route.failure:
            try:
                return route.dial(team, rank, lane)
            except ConnectionError as error:
                route.give_up(str(error))
        raise lost(rank, str(route.failure))


def _check(team: Team, rank: int) -> None:
    """Raise if a connection to or from `rank` is broken. Without one, begin to make one: that fails if it is dead."""
    with _lock:
        route = _route(team, rank)
        if not route.failure and (reason := route.find_break() or sockets.failure_from(_name(team, rank))):
            route.give_up(reason)
        if route.failure:
            raise lost(rank, route.failure)
        if not team.is_near(rank):
            with contextlib.suppress(OSError):  # no descriptor to look with
                _poll(team, rank, 0)


def _probe(team: Team) -> str | None:
    """The first rank of each host connects to the first ranks of a few other hosts."""
    firsts = list(team.hosts.by_first_rank())
    if team.rank not in firsts:
        return None
    position = firsts.index(team.rank)
    others = (firsts[position + 1 :] + firsts[:position])[:_PROBED_HOSTS]
    deadline = time.monotonic() + _PROBE_SECONDS

    def reaches(rank: int) -> bool:
        with _lock:
            route = _route(team, rank)
            try:
                if route.dial(team, rank, 0):
                    return True
                if time.monotonic() > deadline:
                    raise ConnectionError(route.dialers[0].account())
            except ConnectionError as error:
                raise ConnectionError(f"from rank {team.rank}, rank {rank} is out of reach: {error}") from None
        return False

    try:
        wait.until(lambda: sum(map(reaches, others)) == len(others), wait.Watch())
    except ConnectionError as error:
        with _lock:
            for rank in others:
                _route(team, rank).stop_dialing()
        return str(error)
    return None


def _listen(team: Team) -> Contact | str:
    """Open this process's port, unless it is open, or say why that is impossible."""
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
    hosts = {str(each.ip) for each in addresses} if names or not public else {""}
    for port in ports:
        try:
            with contextlib.ExitStack() as stack:
                opened = []
                for host in hosts:
                    opened.append(stack.enter_context(_bind(host, port)))
                    port = opened[0].getsockname()[1]
                for listener in opened:
                    sockets.listen(listener.fileno(), _secret())
                    listener.detach()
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


def _close_in_child() -> None:
    """Peers learn of this process's death from its sockets, so a child must not keep them open."""
    while _routes:
        route = _routes.pop()
        route.stop_dialing()
        for each in route.links.values():
            os.close(each.descriptor)


os.register_at_fork(after_in_child=_close_in_child)
