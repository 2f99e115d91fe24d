"""The steps of making a domain that need more than its one all-gather. All are collective, with signals deferred."""

from __future__ import annotations

import itertools
import mmap
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn, cast

from mpi4py import MPI

from osc_rdma._core.window_memory import WindowMemory
from osc_rdma._memory import capacity, files
from osc_rdma._memory.device.foreign import DeviceBuffer
from osc_rdma._memory.segments import SharedBlock
from osc_rdma._memory.view import View
from osc_rdma._system import limits
from osc_rdma._system.errors import Error
from osc_rdma._team import collectives
from osc_rdma._team.agreement import gather, gather_values, raise_together
from osc_rdma._transports.interface import Role
from osc_rdma._transports.selection import Selection

if TYPE_CHECKING:
    from osc_rdma._core.create import Creation

_SPARE_ADDRESS_SPACE = 16 << 20  # for the control blocks, and whatever else a first contact maps


def negotiate(creation: Creation) -> None:
    _confirm(creation)
    if creation.team.may_get_shm and creation.number > 1:  # many a communicator has only one window
        creation.team.set_up_shm()
    if not creation.peers.agreed:
        _refuse(creation)
    if creation.spec.flavor == MPI.WIN_FLAVOR_SHARED:
        _allocate_shared(creation)
    flavor, ordinary = creation.spec.flavor, creation.peers.any_private
    if creation.peers.large and flavor == MPI.WIN_FLAVOR_ALLOCATE:
        _agree(creation, _check_memory)
        ordinary = _lowest_rank(creation, not creation.memory.maps_peers) >= 0
    dynamic = flavor == MPI.WIN_FLAVOR_DYNAMIC
    optional = dynamic or (creation.peers.any_device and not ordinary)  # an agent serves what can't be mapped
    plan = creation.plan = Selection.of(creation.team).plan(creation.spec.settings, ordinary or optional, optional)
    if plan.atomic_domain:
        _agree(creation, lambda _: setattr(creation, "plan", plan.opened(creation.number)))
    if creation.peers.any_device or (plan.keyed and plan.keyed is not creation.registered):
        _exchange_after(creation, _register)
    if plan.serves_host_locks:
        serve_host_locks(creation)
    if plan.settings.connect == "eager":
        _agree(creation, _connect_all)


def serve_host_locks(creation: Creation) -> None:
    """Before a rank of another host can lock. Its one barrier is a confirmation too."""
    barrier = collectives.Exchange(creation.team, creation.number, _fails(creation, _serve_host_lock))
    lowest = barrier.wait()
    if barrier.was_left():
        collectives.confirm(lowest)
    if lowest >= 0:
        raise_together(creation.comm, creation.failure)


def _fails(creation: Creation, step: Callable[[Creation], None]) -> bool:
    try:
        step(creation)
    except Exception as error:
        creation.failure = error
    return creation.failure is not None


def _agree(creation: Creation, step: Callable[[Creation], None]) -> None:
    """If `step` fails on one rank, raise on all. With a slot, only a failure needs MPI."""
    has_failed = _fails(creation, step)
    if not creation.slot or creation.slot.arrive(has_failed).wait() >= 0:
        raise_together(creation.comm, creation.failure)


def _exchange_after(creation: Creation, step: Callable[[Creation], None]) -> None:
    """Likewise, and share the records again, as `step` leaves them."""
    _fails(creation, step)
    creation.exchange()
    if not creation.peers.agreed:
        _refuse(creation)


def _lowest_rank(creation: Creation, yes: bool) -> int:
    """The lowest rank that says `yes`, or -1."""
    return collectives.begin_barrier(creation.team, creation.number, creation.slot, yes).wait()


def _confirm(creation: Creation) -> None:
    """Raise if a rank has abandoned the domain."""
    if creation.peers.lacks_comm:
        collectives.confirm(collectives.lowest_rank(creation.comm, False))
        creation.team.renew_comm(creation.comm)
    else:
        collectives.confirm(_lowest_rank(creation, False))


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


def _allocate_shared(creation: Creation) -> None:
    """Map the file that rank 0 offers. Only the program touches its pages."""
    reason = "they are on several hosts" if creation.team.spans_hosts else creation.team.why_files_are_closed()
    if reason:
        raise Error(MPI.ERR_RMA_SHARED, f"the ranks cannot share memory: {reason}")
    _exchange_after(creation, _take_part)
    if creation.offered_file:
        os.close(creation.offered_file[0])
        creation.offered_file = None


def _take_part(creation: Creation) -> None:
    peers, team = creation.peers, creation.team
    sizes, alignment, apart = peers.column("size"), max(peers.column("alignment")), all(peers.column("apart"))
    creation.spec = creation.spec._replace(alignment=alignment, apart=apart)
    step = max(alignment, mmap.PAGESIZE) if apart else 1  # parts that lie apart share no page
    *offsets, total = itertools.accumulate((size + -size % step for size in sizes), initial=0)
    block = _map_shared(creation, total, alignment)
    # As on MPICH, an empty part that lies apart has no address.
    parts = [block.address + at if size or not apart else 0 for at, size in zip(offsets, sizes, strict=True)]
    creation.memory = WindowMemory(View(parts[team.rank], sizes[team.rank], block), team.size, parts)


def _map_shared(creation: Creation, size: int, alignment: int) -> SharedBlock:
    team, offer = creation.team, creation.peers.of(0)
    if size >= capacity.LARGE:
        # A page counts against the cgroup of whichever rank touches it first.
        capacity.require(size, size if team.is_one_cgroup else 0, sparse=True)
    fd = os.dup(offer.descriptor) if team.rank == 0 else team.addresses[0].open(offer.descriptor, offer.inode)
    try:
        files.resize(fd, max(size, 1))  # every rank does, so that none has to wait for another
        return SharedBlock(fd, max(size, 1), alignment, merges=team.rank == 0)
    finally:
        os.close(fd)


def _check_memory(creation: Creation) -> None:
    """Raise if the memory could not be filled. Note whether this rank has the address space for its neighbours'."""
    addresses, own = creation.team.addresses, creation.team.rank
    sizes = dict(zip(addresses, creation.peers.column("size", addresses), strict=True))
    on_host = sum(sizes.values())
    in_cgroup = sum(sizes[rank] for rank, address in addresses.items() if address.cgroup == addresses[own].cgroup)
    capacity.require(on_host, in_cgroup)
    creation.memory.maps_peers = limits.has_address_space(on_host - sizes[own] + _SPARE_ADDRESS_SPACE)


def _register(creation: Creation) -> None:
    memory, plan = creation.memory, creation.plan
    if plan.keyed:
        memory.register(plan.keyed, creation.spec.flavor == MPI.WIN_FLAVOR_DYNAMIC)
    creation.registered = plan.keyed
    if memory.on_device:
        creation.devices = plan.devices.open(creation.number, plan.ruled_out)
        creation.on_device = creation.devices.expose(cast(DeviceBuffer, memory.view.owner))


def _serve_host_lock(creation: Creation) -> None:
    """Let other hosts reach our host lock through this rank."""
    plan, first = creation.plan, creation.team.neighbours[0]
    address = creation.peers.of(first).control
    if first != creation.team.rank:
        creation.memory.segments.add(segment := plan.local.map(first, address))
        address += segment.shift
    assert plan.keyed
    plan.keyed.serve_host_lock(creation.memory.registrations[Role.CONTROL], address)


def _connect_all(creation: Creation) -> None:
    for rank in range(creation.team.size):
        if transport := creation.plan.general(rank):
            transport.connect(rank)
