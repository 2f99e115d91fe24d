"""`ofi`: RDMA and messages on any fabric that libfabric drives.

Between hosts it is what `cma` and `fifo` are on one: contiguous data goes straight to and from the target's memory, and
the rest goes to its agent. So all atomics stay the processor's.
"""

from __future__ import annotations

import functools
import threading
from array import array

import numpy as np

from osc_rdma._memory.heap import Allocation
from osc_rdma._system import rdma_devices, settings, wait
from osc_rdma._system.errors import Error, lost
from osc_rdma._team import hosts
from osc_rdma._team.agreement import agree, first_objection, gather, gather_values
from osc_rdma._team.team import Team
from osc_rdma._transports.endpoint import Endpoint
from osc_rdma._transports.interface import LENT, Atomics, Capabilities, Memory, Reach, Registration, Role
from osc_rdma._transports.messages.served import Served
from osc_rdma._transports.ofi import choice, liveness, pinning, region_keys
from osc_rdma._transports.ofi.fabric import Port
from osc_rdma._transports.ofi.rdma import Connection, RdmaEndpoint

_LANES = 2
_TRIAL_SECONDS = 8
_RANKS_A_SEARCH = _HOSTS_A_SEARCH = 64
_lock = threading.RLock()
_after_failed_trials: list[Allocation] = []  # a late write may yet reach them


class _Trial(wait.Progress):
    def check(self, rank: int, seconds: float) -> None:
        if seconds > _TRIAL_SECONDS:
            raise lost(rank, f"no answer in {_TRIAL_SECONDS} s")


class Ofi(Served):
    name = "ofi"
    capabilities = Capabilities(Reach.NETWORK, Atomics.PROCESSOR, applies=True)

    def __init__(self, team: Team) -> None:
        super().__init__(team)
        is_wanted = team.spans_hosts and (settings.ofi_provider() or rdma_devices.usable())
        self.priority = 50 if is_wanted else 5
        self.port: Port | None = None
        self.recall = functools.partial(region_keys.take_back, team)  # type: ignore[method-assign]
        self._searched = self._rounds = 0
        self._suspects: list[int] = []  # the rest of the search's round

    def set_up(self) -> str | None:
        failure = self._agree()
        if failure and self.port:
            with _lock:
                choice.give_back(self.port)
            self.port = None
        return failure

    def _agree(self) -> str | None:
        comm = self.team.comm
        if refusal := first_objection(comm, self._open):
            return f"on rank {refusal[0]}, {refusal[1]}"
        port = self.port
        assert port
        if len(terms := gather_values(comm, port.terms).by_first_rank()) > 1:
            kinds = (f"rank {rank} has {name} with {size}-byte addresses" for rank, (name, size, _) in terms.items())
            return f"the ranks' providers differ: {', '.join(kinds)}"
        if any(gather_values(comm, choice.may_be_overtaken(port)).values):
            port.read_after_writes()
        for neighbour in self.team.addresses.values():
            if neighbour.secret:
                liveness.watch(neighbour.nonce, neighbour.socket_name())
        contact = choice.SECRET + port.name + bytes(-len(port.name) % 8)
        self._contacts = np.frombuffer(gather(comm, array("q", contact)), np.uint8).reshape(comm.size, -1)
        return self._try_out()

    def remark(self) -> str | None:
        if self.port:
            return choice.describe(self.port)
        return None if rdma_devices.usable() else rdma_devices.why_none()

    def register(self, memory: Memory) -> Registration:
        assert self.port
        exposure = super().register(memory)
        if memory.role is Role.REGIONS:
            rdma_key, end = LENT, region_keys.drop_all
        elif memory.role is Role.DATA:
            rdma_key, end = pinning.expose(self.port, memory.address, memory.size, exposure.key), pinning.withdraw
        else:
            return exposure

        def release() -> None:
            exposure.release()
            end(exposure.key)

        return Registration(exposure.key, release, rdma_key)

    def endpoint(self, rank: int) -> Endpoint:
        return RdmaEndpoint(self, rank, self._connection(rank))

    def connect(self, rank: int) -> None:
        for lane in range(_LANES):
            self._connection(rank).link(lane)

    def check(self, rank: int) -> None:
        """A neighbour's end shows without a connection."""
        if self._is_connected(rank) or not self.team.is_near(rank):
            if reason := self._connection(rank).failure():
                raise lost(rank, reason)

    def search(self) -> None:
        """Ask a rank of each other host about its neighbours, of which each round takes the next."""
        team = self.team
        if not self._suspects:
            self._rounds += 1
            self._suspects = hosts.one_rank_of_each(team.hosts, self._rounds)
        suspects, self._suspects = self._suspects[:_HOSTS_A_SEARCH], self._suspects[_HOSTS_A_SEARCH:]
        for suspect in suspects:
            asked = team.counterparts[team.hosts.numbers[suspect]]
            if asked != team.rank:
                self.check(asked)
                if (ended := self._connection(asked).ask_about(team.nonces[suspect])) and ended in team.nonces:
                    raise lost(team.nonces.index(ended), "its process has ended")
        for _ in range(min(_RANKS_A_SEARCH, team.size)):  # a link may have broken, too
            self._searched = (self._searched + 1) % team.size
            if self._is_connected(self._searched):
                self.check(self._searched)

    def _is_connected(self, rank: int) -> bool:
        return self.team.has_met(rank) and self.port in self.team.process(rank).connections

    def _connection(self, rank: int) -> Connection:
        assert self.port
        connections = self.team.process(rank).connections
        if self.port not in connections:
            secret, address = self._contacts[rank, :16].tobytes(), self._contacts[rank, 16:].tobytes()
            try:
                connections.setdefault(self.port, Connection(self.port, self.team.nonces[rank], address, secret))
            except (OSError, MemoryError) as error:
                raise self.team.unreachable(rank, error) from None
        connection: Connection = connections[self.port]
        return connection

    def _open(self) -> str | None:
        """Open this process's port, or say why that is impossible."""
        self.start_agent()
        with _lock:
            try:
                self.port = choice.port_for(self.team)
            except OSError as error:
                return error.strerror or str(error)
        return None

    def _try_out(self) -> str | None:
        """Collective: a read, a write and a message from each rank to its partner. Return the first failure."""
        team = self.team
        # A rank of the next host: the one after this rank's counterpart, and so on another card if there is one.
        ranks = hosts.one_rank_of_each(team.hosts, team.position + 1)
        partner = ranks[(int(team.hosts.numbers[team.rank]) + 1) % len(ranks)]

        def offer() -> tuple[Allocation, Registration]:
            words = Allocation(16)
            memoryview(words).cast("q")[0] = team.nonces[team.rank]
            return words, self.register(Memory(Role.DATA, words.address, words.size))

        def attempt() -> str | None:
            address, key, rdma_key = table[3 * partner : 3 * partner + 3]
            if not rdma_key:
                return f"rank {partner} cannot register memory (see ulimit -l)"
            try:
                found = RdmaEndpoint(self, partner, self._connection(partner)).try_out(_Trial(), address, key, rdma_key)
            except Error as error:
                return f"from rank {team.rank}, with {self.remark()}: {error}"
            is_right = list(array("q", found)) == 2 * [team.nonces[partner]]
            return None if is_right else f"from rank {team.rank} to rank {partner}, a write or a read gave wrong bytes"

        words, registration = agree(team.comm, offer)
        _after_failed_trials.append(words)
        try:
            table = gather(team.comm, [words.address, registration.key, registration.rdma_key])
            failure = first_objection(team.comm, attempt)
        finally:
            registration.release()
        if not failure:
            _after_failed_trials.remove(words)
        return failure[1] if failure else None
