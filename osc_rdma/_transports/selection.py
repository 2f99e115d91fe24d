"""Choose transports by what they declare. Every rank of a team comes to the same answer, and the team remembers it."""

from __future__ import annotations

import functools
import importlib.metadata

from mpi4py import MPI

from osc_rdma._system.errors import Error
from osc_rdma._team.agreement import agree, gather_values
from osc_rdma._team.team import Team
from osc_rdma._transports.cuda import Cuda
from osc_rdma._transports.host.cma import Cma
from osc_rdma._transports.host.fifo import Fifo
from osc_rdma._transports.host.shm import Shm
from osc_rdma._transports.interface import Atomics, Reach, Transport
from osc_rdma._transports.mpi import Mpi
from osc_rdma._transports.ofi import Ofi
from osc_rdma._transports.plan import Plan, Settings
from osc_rdma._transports.plugin import base
from osc_rdma._transports.plugin.adapter import Adapter
from osc_rdma._transports.tcp import Tcp

BUILT_IN: tuple[type[Transport], ...] = (Shm, Cuda, Cma, Fifo, Ofi, Tcp, Mpi)


@functools.cache
def _plugins() -> dict[str, type[base.Transport] | str]:
    """Each that is installed, or why it could not be loaded."""
    found: dict[str, type[base.Transport] | str] = {}
    for entry in importlib.metadata.entry_points(group="osc_rdma.transports"):
        if entry.name not in found and all(entry.name != each.name for each in BUILT_IN):
            try:
                kind = entry.load()
                if not (isinstance(kind, type) and issubclass(kind, base.Transport) and kind.name == entry.name):
                    raise TypeError(f"{entry.value} is not a subclass of osc_rdma.Transport named {entry.name!r}")
                found[entry.name] = kind
            except Exception as error:
                found[entry.name] = f"it failed to load: {type(error).__name__}: {error}"
    return found


class Selection:
    """The transports of a team, and the plans made of them. Making one, `plan` and `failure_of` are collective."""

    @classmethod
    def of(cls, team: Team) -> Selection:
        selection: Selection = team.transports or cls(team)
        team.transports = selection
        return selection

    def __init__(self, team: Team) -> None:
        self._team = team
        self.transports: dict[str, Transport] = {kind.name: kind(team) for kind in BUILT_IN}
        self.verdicts = self._compare(agree(team.comm, self._assess))
        self._failures: dict[Transport, str | None] = {}  # of those that have been set up
        self.plans: dict[tuple[Settings, bool, bool], Plan] = {}  # by the arguments of `plan`

    def plan(self, settings: Settings, ordinary: bool, optional: bool) -> Plan:
        """`ordinary`: peers must reach memory that they can't map; if `optional`, only where a transport allows it."""
        key = settings, ordinary, optional
        if key not in self.plans:
            self.plans[key] = self._work_out(*key)
        return self.plans[key]

    def named(self, setting: str) -> list[str]:
        """The transports that a setting lists."""
        names = [name.strip() for name in setting.removeprefix("^").split(",") if name.strip()]
        for name in names:
            if name not in self.verdicts:
                valid = ", ".join(self.verdicts)
                raise Error(MPI.ERR_INFO_VALUE, f"unknown transport {name!r}; the valid ones are {valid}")
        return names

    def failure_of(self, transport: Transport) -> str | None:
        """Set the transport up, unless that has been tried, and say why it doesn't work."""
        if transport not in self._failures:
            self._failures[transport] = transport.set_up()
        return self._failures[transport]

    def check(self, rank: int) -> None:
        for transport in self._working():
            transport.check(rank)

    def search(self) -> None:
        for transport in self._working():
            transport.search()

    def _working(self) -> list[Transport]:
        return [transport for transport, failure in list(self._failures.items()) if not failure]

    def _assess(self) -> dict[str, int | str]:
        """The priority of each transport that this process can use, and for the others the reason."""
        plugins = _plugins().items()
        self.transports |= {name: Adapter(self._team, kind) for name, kind in plugins if not isinstance(kind, str)}
        verdicts: dict[str, int | str] = {}
        for name, transport in self.transports.items():
            try:
                verdicts[name] = transport.refusal() or transport.priority
            except Exception as error:
                verdicts[name] = f"its check failed: {type(error).__name__}: {error}"
        return verdicts | {name: kind for name, kind in plugins if isinstance(kind, str)}

    def _compare(self, own: dict[str, int | str]) -> dict[str, int | str]:
        """The same for all ranks together."""
        everyone = gather_values(self._team.comm, own).by_first_rank()
        verdicts: dict[str, int | str] = {}
        for name in dict.fromkeys(name for assessed in everyone.values() for name in assessed):
            each = {rank: assessed.get(name, "it is not installed") for rank, assessed in everyone.items()}
            reasons = (f"on rank {rank}, {verdict}" for rank, verdict in each.items() if isinstance(verdict, str))
            verdicts[name] = next(reasons, None) or min(each.values())
        return verdicts

    def _sort(self, setting: str) -> tuple[list[Transport], dict[str, str]]:
        """The transports of host memory that a setting allows, best first; and why any other is ruled out."""
        listed, excludes = self.named(setting), setting.startswith("^")
        priorities, ruled_out = {}, {}
        for name, verdict in self.verdicts.items():
            is_forced = name in listed and not excludes
            if listed and (name in listed) == excludes:
                ruled_out[name] = f"excluded by OSC_RDMA_TRANSPORTS or osc_rdma_transports ({setting})"
            elif isinstance(verdict, str):
                ruled_out[name] = verdict
            elif verdict < 0 and not is_forced:
                ruled_out[name] = "it is used only where it is named"
            elif self.transports[name].capabilities.reach is Reach.NETWORK and not (
                self._team.spans_hosts or is_forced
            ):
                ruled_out[name] = f"a job on one host opens no port unless {name} is named"
            elif not self.transports[name].capabilities.devices:
                priorities[name] = verdict
        order = sorted(priorities, key=lambda name: (-priorities[name], name))
        return [self.transports[name] for name in order], ruled_out

    def _work_out(self, settings: Settings, ordinary: bool, optional: bool) -> Plan:
        team = self._team
        usable, ruled_out = self._sort(settings.transports)
        local = next(each for each in self.transports.values() if each.capabilities.maps)
        devices = next(each for each in self.transports.values() if each.capabilities.devices)
        plan = Plan(team, settings, local, devices, ruled_out, maps=team.size == 1)
        if team.spans_hosts:
            distant = (each for each in usable if each.capabilities.reach is not Reach.HOST)
            plan.far = next((each for each in distant if self._works(each, plan)), None)
            if not plan.far:
                raise _unreachable(plan, "other hosts")
        if plan.far and plan.far.capabilities.atomics is Atomics.OWN:
            plan.near = plan.far
            plan.maps = local in usable[: usable.index(plan.far)] and self._works(local, plan)
        elif len(team.hosts.values) < team.size:
            self._plan_host(plan, usable, ordinary)
            if not plan.near and not (plan.maps and (plan.immediate or optional or not ordinary)):
                raise _unreachable(plan, "ordinary memory of this host" if plan.maps else "the ranks of this host")
        if plan.near and plan.near.capabilities.atomics is Atomics.OWN:
            plan.far, plan.immediate = plan.far and plan.near, None
        return plan

    def _plan_host(self, plan: Plan, usable: list[Transport], ordinary: bool) -> None:
        for transport in usable:
            able = transport.capabilities
            if plan.maps and not ordinary:
                return
            if (plan.maps and plan.immediate and able.reach is not Reach.HOST) or not self._works(transport, plan):
                continue
            if able.maps:
                plan.maps = True
            elif able.atomics is Atomics.NONE:
                plan.immediate = plan.immediate or transport
            else:
                plan.near = transport
                return

    def _works(self, transport: Transport, plan: Plan) -> bool:
        if failure := self.failure_of(transport):
            plan.ruled_out[transport.name] = failure
        return not failure


def _unreachable(plan: Plan, what: str) -> Error:
    reasons = "; ".join(f"{name}: {reason}" for name, reason in plan.ruled_out.items())
    return Error(MPI.ERR_UNSUPPORTED_OPERATION, f"no transport reaches {what} ({reasons})")
