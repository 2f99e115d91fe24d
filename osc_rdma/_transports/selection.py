"""Choose the transports of a window. Every rank of a team comes to the same answer, and the team remembers it."""

from __future__ import annotations

import functools
import importlib.metadata
from dataclasses import dataclass, field

from mpi4py import MPI

from osc_rdma._system.errors import Error
from osc_rdma._team.agreement import agree, gather_values
from osc_rdma._team.team import Team
from osc_rdma._transports import cma, fifo, tcp
from osc_rdma._transports.base import Transport
from osc_rdma._transports.carrier import Carrier
from osc_rdma._transports.cma import Cma
from osc_rdma._transports.cuda import Cuda
from osc_rdma._transports.endpoint import Endpoint
from osc_rdma._transports.fifo import Fifo
from osc_rdma._transports.mpi import RDMA_PRIORITY, Mpi
from osc_rdma._transports.primitive import PrimitiveEndpoint
from osc_rdma._transports.shm import Shm
from osc_rdma._transports.tcp import Tcp

_BUILT_IN = (Shm, Cuda, Cma, Fifo, Tcp, Mpi)
_COHERENT = (None, Fifo, Tcp)
_ON_HOST = (Shm, Cma, Fifo)


@dataclass
class Plan:
    maps: bool = False  # peers of a host map each other's control blocks and shareable memory
    cma: bool = False
    near: type[Transport] | None = None  # takes to peers of this host what those two can't
    far: type[Transport] | None = None  # takes everything to other hosts
    ipc: bool = False  # peers of a host map each other's device memory
    rdma: bool = False  # all hosts have an RDMA device
    ruled_out: dict[str, str] = field(default_factory=dict)

    @property
    def carrier(self) -> type[Transport] | None:
        """A transport whose atomics aren't the processor's. It then takes all locks and accumulates of the window."""
        return self.far if self.far not in _COHERENT else self.near if self.near not in _COHERENT else None

    @functools.cached_property
    def names(self) -> list[str]:
        used = [self.maps and Shm, self.cma and Cma, self.near, self.far]
        return list(dict.fromkeys(each.name for each in used if each))


@functools.cache
def _installed() -> dict[str, type[Transport] | str]:
    """Every transport here, or why it could not be loaded."""
    found: dict[str, type[Transport] | str] = {each.name: each for each in _BUILT_IN}
    for entry in importlib.metadata.entry_points(group="osc_rdma.transports"):
        if entry.name not in found:
            try:
                loaded = entry.load()
                if not (isinstance(loaded, type) and issubclass(loaded, Transport) and loaded.name == entry.name):
                    raise TypeError(f"{entry.value} is not a subclass of osc_rdma.Transport named {entry.name!r}")
                found[entry.name] = loaded
            except Exception as error:
                found[entry.name] = f"it failed to load: {type(error).__name__}: {error}"
    return found


def _assess(team: Team) -> dict[str, int | str]:
    """The priority of each transport that this process can use in the team, and for the others the reason."""

    def assess(transport: type[Transport] | str) -> int | str:
        try:
            return transport if isinstance(transport, str) else transport.unreachable(team.hosts) or transport.priority
        except Exception as error:
            return f"its check failed: {type(error).__name__}: {error}"

    return {name: assess(transport) for name, transport in _installed().items()}


def known(team: Team) -> dict[str, int | str]:
    """Collective: the same as `_assess`, for all ranks together."""
    if known not in team.cache:
        everyone = gather_values(team.comm, agree(team.comm, functools.partial(_assess, team))).by_first_rank()
        verdicts: dict[str, int | str] = {}
        for name in dict.fromkeys(name for assessed in everyone.values() for name in assessed):
            each = {rank: assessed.get(name, "it is not installed") for rank, assessed in everyone.items()}
            reasons = (f"on rank {rank}, {verdict}" for rank, verdict in each.items() if isinstance(verdict, str))
            verdicts[name] = next(reasons, None) or min(each.values())
        team.cache[known] = verdicts
    result: dict[str, int | str] = team.cache[known]
    return result


def named(team: Team, setting: str) -> list[str]:
    """Collective: the transports that a setting lists."""
    valid, names = known(team), [name.strip() for name in setting.removeprefix("^").split(",") if name.strip()]
    for name in names:
        if name not in valid:
            raise Error(MPI.ERR_INFO_VALUE, f"unknown transport {name!r}; the valid ones are {', '.join(valid)}")
    return names


def endpoints(
    team: Team, plan: Plan, carrier: Carrier | None, rank: int, wants_direct: bool
) -> tuple[Endpoint | None, Endpoint | None]:
    """The endpoint that reaches all of a peer's memory, and that of `cma`; either only where the plan has it."""
    if carrier:
        return PrimitiveEndpoint(rank, carrier), None
    if rank == team.rank:
        return None, None
    transport = plan.near if team.is_near(rank) else plan.far
    endpoint = None
    if transport:
        endpoint = fifo.endpoint(team, rank, plan.cma) if transport is Fifo else tcp.endpoint(team, rank)
    try:
        return endpoint, cma.endpoint(team, rank) if wants_direct and plan.cma and team.is_near(rank) else None
    except OSError as error:
        if endpoint:
            return endpoint, None
        raise team.unreachable(rank, error) from None


def connect_all(team: Team, plan: Plan) -> None:
    for rank in range(team.size):
        if rank != team.rank and (plan.near if team.is_near(rank) else plan.far) is Tcp:
            for lane in range(tcp.LANES):
                tcp.link(team, rank, lane)


def choose(team: Team, setting: str, private: bool, optional: bool) -> Plan:
    """Collective. `private`: peers must reach memory that they can't map; if `optional`, only where they can."""
    key = (choose, setting, private, optional)
    if key not in team.cache:
        team.cache[key] = _Choice(team, setting).plan(private, optional)
    plan: Plan = team.cache[key]
    return plan


class _Choice:
    def __init__(self, team: Team, setting: str) -> None:
        self._team, self._plan = team, Plan()
        verdicts = known(team)
        listed = named(team, setting)
        forced = [] if setting.startswith("^") else listed
        self._plan.rdma = verdicts[Mpi.name] == RDMA_PRIORITY
        priorities = {}
        for name, verdict in verdicts.items():
            if listed and (name in listed) == setting.startswith("^"):
                verdict = f"excluded by OSC_RDMA_TRANSPORTS or osc_rdma_transports ({setting})"
            elif isinstance(verdict, int) and verdict < 0 and name not in forced:
                verdict = "it is used only where it is named"
            elif name == Tcp.name and not team.spans_hosts and name not in forced:
                verdict = "a job on one host opens no port unless tcp is named"
            if isinstance(verdict, str):
                self._plan.ruled_out[name] = verdict
            else:
                priorities[name] = verdict
        self._plan.ipc = priorities.pop(Cuda.name, None) is not None
        usable = (_installed()[name] for name in sorted(priorities, key=lambda name: (-priorities[name], name)))
        self._usable = [each for each in usable if not isinstance(each, str)]

    def plan(self, private: bool, optional: bool) -> Plan:
        plan, team = self._plan, self._team
        if team.size == 1:
            plan.maps = True
            return plan
        if team.spans_hosts:
            plan.far = next((each for each in self._usable if each not in _ON_HOST and self._works(each)), None)
            if not plan.far:
                raise self._unreachable("other hosts")
        if plan.carrier:
            plan.maps = Shm in self._usable[: self._usable.index(plan.carrier)] and self._works(Shm)
        elif len(team.hosts.values) < team.size:
            self._plan_host(private)
            if not plan.near and not (plan.maps and (plan.cma or optional or not private)):
                raise self._unreachable("ordinary memory of this host" if plan.maps else "the ranks of this host")
        if plan.carrier:
            plan.near, plan.far, plan.cma = plan.carrier, plan.far and plan.carrier, False
        return plan

    def _plan_host(self, private: bool) -> None:
        plan = self._plan
        for transport in self._usable:
            if plan.maps and not private:
                return
            if (plan.maps and plan.cma and transport is not Fifo) or not self._works(transport):
                continue
            if transport not in (Shm, Cma):
                plan.near = transport
                return
            plan.maps, plan.cma = plan.maps or transport is Shm, plan.cma or transport is Cma

    def _works(self, transport: type[Transport]) -> bool:
        key = (_Choice, transport)
        if key not in self._team.cache:
            self._team.cache[key] = transport._set_up(self._team)
        if self._team.cache[key]:
            self._plan.ruled_out[transport.name] = self._team.cache[key]
        return not self._team.cache[key]

    def _unreachable(self, what: str) -> Error:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in self._plan.ruled_out.items())
        return Error(MPI.ERR_UNSUPPORTED_OPERATION, f"no transport reaches {what} ({reasons})")
