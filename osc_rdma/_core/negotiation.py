"""The steps of making a domain that need more than its one all-gather. All are collective, with signals deferred."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn, TypeVar

from mpi4py import MPI

from osc_rdma._core import shared
from osc_rdma._memory import capacity
from osc_rdma._system import limits
from osc_rdma._system.errors import Error
from osc_rdma._team import collectives
from osc_rdma._team.agreement import agree, gather, gather_values, raise_together
from osc_rdma._transports.interface import Memory, Role
from osc_rdma._transports.selection import Selection

if TYPE_CHECKING:
    from osc_rdma._core.create import Creation

_T = TypeVar("_T")
_SPARE_ADDRESS_SPACE = 16 << 20  # for the control blocks, and whatever else a first contact maps


def negotiate(creation: Creation) -> None:
    _confirm(creation)
    if creation.team.may_get_board and creation.number > 1:  # many a communicator has only one window
        creation.team.put_up_board()
    if creation.peers.agreed and creation.spec.flavor == MPI.WIN_FLAVOR_SHARED:
        shared.allocate(creation)
    if not creation.peers.agreed:
        _refuse(creation)
    flavor, ordinary = creation.spec.flavor, creation.peers.any_private
    if creation.peers.large and flavor == MPI.WIN_FLAVOR_ALLOCATE:
        creation.memory.maps_peers = _agree(creation, functools.partial(_check_memory, creation))
        ordinary = _vote(creation, not creation.memory.maps_peers) >= 0
    dynamic = flavor == MPI.WIN_FLAVOR_DYNAMIC
    plan = creation.plan = Selection.of(creation.team).plan(creation.spec.settings, ordinary or dynamic, dynamic)
    if plan.atomic_domain:
        _agree(creation, lambda: setattr(creation, "plan", plan.opened(creation.number)))
    if creation.peers.any_device or (plan.keyed and plan.keyed is not creation.registered):
        _register(creation, dynamic)
    if plan.serves_gates:
        _agree(creation, functools.partial(_serve_gate, creation))  # before a rank of another host can lock
    if plan.settings.connect == "eager":
        _agree(creation, functools.partial(_connect_all, creation))


def _agree(creation: Creation, step: Callable[[], _T]) -> _T:
    return agree(creation.comm, step, creation.seat)


def _vote(creation: Creation, yes: bool) -> int:
    """The lowest rank that says `yes`, or -1."""
    return collectives.vote_on_window(creation.team, creation.number, creation.seat, yes).wait()


def _confirm(creation: Creation) -> None:
    """Raise if a rank has abandoned the domain."""
    if creation.peers.lacks_comm:
        collectives.confirm(creation.comm)
        creation.team.renew_comm(creation.comm)
    elif (rank := _vote(creation, False)) >= 0:
        raise collectives.interrupted(rank)


def _refuse(creation: Creation) -> NoReturn:
    """A rank has failed, or the ranks' specs differ."""
    raise_together(creation.comm, creation.failure)
    if len(set(gather(creation.comm, [creation.spec.flavor]))) > 1:
        raise Error(MPI.ERR_RMA_FLAVOR, "the ranks are making windows of different flavors")
    settings = gather_values(creation.comm, creation.spec.settings).by_first_rank()
    for setting in settings.values():
        Selection.of(creation.team).named(setting.transports)
    other = next(rank for rank, setting in settings.items() if setting != settings[0])
    raise Error(MPI.ERR_INFO_VALUE, f"the hints differ: rank 0 has {settings[0]}, rank {other} has {settings[other]}")


def _check_memory(creation: Creation) -> bool:
    """Raise if the memory could not be filled. Return whether this rank has the address space for its neighbours'."""
    addresses, own = creation.team.addresses, creation.team.rank
    sizes = dict(zip(addresses, creation.peers.column("size", addresses), strict=True))
    on_host = sum(sizes.values())
    in_cgroup = sum(sizes[rank] for rank, address in addresses.items() if address.cgroup == addresses[own].cgroup)
    capacity.require(on_host, in_cgroup)
    return limits.has_address_space(on_host - sizes[own] + _SPARE_ADDRESS_SPACE)


def _register(creation: Creation, dynamic: bool) -> None:
    memory, plan = creation.memory, creation.plan

    def keys() -> list[int]:
        found = [0, 0, 0]
        if plan.keyed:
            memory.register(plan.keyed, dynamic)
            control, data = memory.registrations[Role.CONTROL], memory.registrations[Role.DATA]
            found = [control.key, data.key, data.rdma_key]
        if memory.on_device:
            creation.devices = plan.devices.open(creation.number, plan.ruled_out)
            found[1] = creation.devices.register(Memory(Role.DATA, memory.view.address, memory.view.size)).key
        return found

    table = gather(creation.comm, agree(creation.comm, keys))
    for column, name in enumerate(("control_key", "key", "rdma_key")):
        creation.peers.set_column(name, table[column::3])


def _serve_gate(creation: Creation) -> None:
    """Let other hosts reach this host's gate through this rank."""
    plan, first = creation.plan, creation.team.neighbours[0]
    address = creation.peers.of(first).control
    if first != creation.team.rank:
        creation.memory.segments.add(segment := plan.local.map(first, address))
        address += segment.shift
    assert plan.keyed
    plan.keyed.serve_gate(creation.memory.registrations[Role.CONTROL], address)


def _connect_all(creation: Creation) -> None:
    for rank in range(creation.team.size):
        if transport := creation.plan.general(rank):
            transport.connect(rank)
