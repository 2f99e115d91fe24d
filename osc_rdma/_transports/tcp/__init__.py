"""`tcp`: the messages of `fifo` over sockets, served by the target's agent.

Each direction between two processes has its own connections, one a lane, which the origin opens on first use. So two
ranks that dial each other at once have nothing to settle, and a reply goes straight to the thread that waits for it.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import time
from array import array

from osc_rdma._system import wait
from osc_rdma._system.errors import is_shortage, lost
from osc_rdma._team.agreement import first_objection, gather, gather_values
from osc_rdma._transports.endpoint import Endpoint
from osc_rdma._transports.interface import Atomics, Capabilities, Reach
from osc_rdma._transports.messages import sockets
from osc_rdma._transports.messages.active_messages import ActiveMessages
from osc_rdma._transports.messages.link import Link
from osc_rdma._transports.messages.served import Served
from osc_rdma._transports.tcp import dialer, interfaces, listener
from osc_rdma._transports.tcp.lanes import Lanes
from osc_rdma._transports.tcp.search import Search

LANES = 2
_PROBED_HOSTS, _PROBE_SECONDS = 3, 3.0
_lock = threading.RLock()


class Tcp(Served):
    name = "tcp"
    priority = 30
    capabilities = Capabilities(Reach.NETWORK, Atomics.PROCESSOR, applies=True)

    def set_up(self) -> str | None:
        team = self.team
        if refusal := first_objection(team.comm, self._listen):
            return f"rank {refusal[0]} cannot listen: {refusal[1]}"
        own = listener.open_port(team.spans_hosts)
        self._addresses = gather_values(team.comm, own.addresses)  # the ranks of a host share one list
        self._rows = gather(team.comm, [own.port, *array("q", own.secret)])
        self._search = Search(team.rank, team.size, self._suspect)
        failure = first_objection(team.comm, self._probe)
        return failure[1] if failure else None

    def endpoint(self, rank: int) -> Endpoint:
        return ActiveMessages(self, rank, functools.partial(self._link, rank), LANES)

    def connect(self, rank: int) -> None:
        for lane in range(LANES):
            self._link(rank, lane)

    def check(self, rank: int) -> None:
        """Without a connection, begin to make one: that fails if the rank is dead."""
        with _lock:
            self._check_connections(rank)
            if not self.team.is_near(rank):
                with contextlib.suppress(OSError):  # no descriptor to look with
                    self._poll(rank, 0)

    def search(self) -> None:
        with _lock:
            self._search.step()

    def contact(self, rank: int) -> listener.Contact:
        row = self._rows[3 * rank : 3 * rank + 3]
        return listener.Contact(self._addresses[rank], row[0], row[1:].tobytes())

    def _suspect(self, rank: int) -> dialer.Dialer | None:
        if self.team.is_near(rank):
            return None
        if self.team.has_met(rank) and (self._lanes(rank).links or self._lanes(rank).failure):
            self._check_connections(rank)
            return None
        if reason := sockets.failure_from(self._name(rank)):
            raise lost(rank, reason)
        return self._dialer(rank)

    def _check_connections(self, rank: int) -> None:
        lanes = self._lanes(rank)
        if not lanes.failure and (reason := lanes.find_break() or sockets.failure_from(self._name(rank))):
            lanes.give_up(reason)
        if lanes.failure:
            raise lost(rank, lanes.failure)

    def _link(self, rank: int, lane: int) -> Link:
        try:
            return wait.until(functools.partial(self._poll, rank, lane), self.team, rank)
        except (OSError, MemoryError) as error:  # a shortage at either end, which may pass
            raise self.team.unreachable(rank, error) from None

    def _lanes(self, rank: int) -> Lanes:
        connections: dict[object, Lanes] = self.team.process(rank).connections
        return connections.get(self.name) or connections.setdefault(self.name, Lanes())

    def _name(self, rank: int) -> int:
        """What a process calls itself when it dials."""
        return self.team.nonces[rank] % (1 << 64)

    def _dialer(self, rank: int, deadline: float = math.inf) -> dialer.Dialer:
        addresses, port, secret = self.contact(rank)
        candidates = interfaces.candidates(addresses, self._addresses[self.team.rank])
        return dialer.dial(candidates, port, secret, self._name(self.team.rank), deadline)

    def _poll(self, rank: int, lane: int) -> Link | None:
        with _lock:
            lanes = self._lanes(rank)
            if not lanes.failure:
                try:
                    return lanes.dial(lane, functools.partial(self._dialer, rank))
                except ConnectionError as error:
                    lanes.give_up(str(error))
            raise lost(rank, str(lanes.failure))

    def _probe(self) -> str | None:
        """The first rank of each host connects to the first ranks of a few other hosts."""
        if self.team.position:
            return None
        own, firsts = self.team.rank, self.team.counterparts
        host = firsts.index(own)
        for rank in (firsts[host + 1 :] + firsts[:host])[:_PROBED_HOSTS]:
            if not (links := self._lanes(rank).links):
                try:
                    with contextlib.closing(self._dialer(rank, time.monotonic() + _PROBE_SECONDS)) as calling:
                        proven = wait.until(calling.__next__, wait.Progress())
                except ConnectionError as error:
                    return f"from rank {own}, rank {rank} is out of reach: {error}"
                with _lock:
                    links.setdefault(0, Link.over_socket(proven.detach()))
        return None

    def _listen(self) -> str | None:
        """Open this process's port, or say why that is impossible."""
        self.start_agent()
        with _lock:
            try:
                listener.open_port(self.team.spans_hosts)
            except OSError as error:
                if is_shortage(error):
                    raise
                return error.strerror or str(error)
        return None
