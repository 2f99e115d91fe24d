"""How a domain reaches each rank: what it maps, and which endpoint it has."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING

from mpi4py import MPI

from osc_rdma._core.peer_table import Home
from osc_rdma._core.protocols.fragments import Fragments
from osc_rdma._core.regions.region_cache import Regions
from osc_rdma._core.sync import remote_counters
from osc_rdma._core.target import Peer
from osc_rdma._memory.view import View
from osc_rdma._system.errors import Error
from osc_rdma._transports.plan import Accumulates

if TYPE_CHECKING:
    from osc_rdma._core.domain import Domain
    from osc_rdma._core.peer_table import Record

_ANCHOR, _PINS = remote_counters.anchor_offset(), remote_counters.pins_offset()
_NOTHING = View(0, 0, None)


def connect(domain: Domain, rank: int) -> Peer:
    plan, record, dynamic = domain.plan, domain.peers.of(rank), domain.spec.flavor == MPI.WIN_FLAVOR_DYNAMIC
    control = map_words(domain, rank, record.control)
    mapped_at = None if dynamic else _map_memory(domain, rank, record)
    # Nothing would keep a region attached during an immediate copy, unless its table is mapped.
    endpoint = plan.endpoint(rank, wants_immediate=mapped_at is None and (control != 0 or not dynamic))
    if endpoint and domain.pool:
        endpoint = Fragments(endpoint, domain.pool)
    general, in_place = plan.general(rank), plan.accumulates is Accumulates.IN_PLACE
    words = remote_counters.RemoteCounters(
        control, endpoint, record.control, record.control_key, domain.team, domain.memory.control
    )
    regions = None
    if dynamic:
        heap = domain.team.process(rank).heap if control and rank != domain.rank else None
        regions = Regions(control and control + _ANCHOR, heap, bool(plan.atomic_domain), domain.spec.drains)
    features = {
        "endpoint": endpoint,
        "applies": general and in_place,
        "copies": endpoint and not general,
        "native": plan.accumulates is Accumulates.NATIVE,
        "mapped lock": control and in_place,
    }
    return Peer(rank, record, mapped_at, words, endpoint, regions, frozenset(filter(features.get, features)))


def map_words(domain: Domain, rank: int, address: int) -> int:
    """The address here of a rank's words; or 0, where their atomics must go through an endpoint."""
    return _here(domain, rank, address) if domain.plan.maps_rank(rank) and not domain.plan.atomic_domain else 0


def _here(domain: Domain, rank: int, address: int) -> int:
    if rank == domain.rank:
        return address
    segment = domain.plan.local.map(rank, address)
    domain.memory.segments.add(segment)
    return address + segment.shift


def _is_mappable(domain: Domain, rank: int, record: Record) -> bool:
    return record.home == Home.HEAP and domain.memory.maps_peers and domain.plan.maps_rank(rank)


def _map_memory(domain: Domain, rank: int, record: Record) -> int | None:
    if record.on_device or not domain.plan.maps_rank(rank):
        return None
    if domain.memory.parts:
        return domain.memory.parts[rank]
    if rank == domain.rank or not record.size:
        return record.address
    return _here(domain, rank, record.address) if _is_mappable(domain, rank, record) else None


def view_of(domain: Domain, rank: int) -> tuple[View, int]:
    """A rank's memory, which stays allocated while the view lives, and its unit. It is empty unless mapped here."""
    memory = domain.memory
    if domain.spec.flavor == MPI.WIN_FLAVOR_DYNAMIC:
        raise Error(MPI.ERR_RMA_FLAVOR, "a dynamic window has no memory to query")
    if rank == MPI.PROC_NULL:
        rank = next((rank for rank, size in enumerate(domain.peers.column("size")) if size), 0)
    if not 0 <= rank < domain.size:
        raise Error(MPI.ERR_RANK, f"rank {rank} is not among the window's ranks 0..{domain.size - 1}")
    record = domain.peers.of(rank)
    if rank == domain.rank and not memory.on_device:
        return memory.view, record.unit
    if memory.parts:
        return View(memory.parts[rank], record.size, memory.view), record.unit
    if not (record.size and _is_mappable(domain, rank, record)):
        return _NOTHING, record.unit
    if rank not in memory.views:
        data, control = (domain.plan.local.map(rank, address) for address in (record.address, record.control))
        pins = record.control + control.shift + _PINS
        memory.views[rank] = View(record.address + data.shift, record.size, (data, control), pins)
    return memory.views[rank], record.unit


def statistics(domain: Domain) -> dict[str, dict[str, int]]:
    """For each transport, what this rank has sent through it."""
    totals = {name: [0, 0, 0] for name in domain.plan.names}
    for peer in domain.touched:
        for name, *counts in peer.statistics(domain.plan.local.name):
            if any(counts):
                totals[name] = list(map(operator.add, totals.get(name, (0, 0, 0)), counts))
    return {name: dict(zip(("operations", "bytes", "waits"), row, strict=True)) for name, row in totals.items()}
