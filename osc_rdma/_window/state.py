"""How a window reaches each peer: its memory, its counters and its devices."""

from __future__ import annotations

import operator
import threading
from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from mpi4py import MPI

from osc_rdma._memory import capacity
from osc_rdma._memory.heap import Allocation
from osc_rdma._memory.view import View
from osc_rdma._protocol import words
from osc_rdma._protocol.attachments import ON_DEVICE, Attachments
from osc_rdma._protocol.peers import Peer
from osc_rdma._protocol.regions import Regions
from osc_rdma._system.deferral import Deferral
from osc_rdma._system.errors import Error
from osc_rdma._team.agreement import agree, gather, raise_together
from osc_rdma._team.collectives import Exchange
from osc_rdma._transports import selection
from osc_rdma._transports.carrier import COUNTERS
from osc_rdma._transports.cuda.arrays import DeviceBuffer
from osc_rdma._transports.cuda.route import DeviceRoute
from osc_rdma._transports.messages import exposures
from osc_rdma._transports.primitive import PrimitiveEndpoint
from osc_rdma._window import operations
from osc_rdma._window.epochs import Window
from osc_rdma._window.holdings import NOTHING, Holdings
from osc_rdma._window.records import Home

if TYPE_CHECKING:
    from osc_rdma._window.records import Record

_ANCHOR, _PINS = words.anchor_offset(), words.pins_offset()
_MOST_COUNTERS = (1 << 31) - 1
_lock = threading.RLock()


class _NewCounters(NamedTuple):
    """What `Set_num_notify` needs to go on after an interrupt."""

    exchange: Exchange
    block: Allocation | None
    key: int
    failure: Exception | None


class State(Holdings):
    name = ""
    stand_in: MPI.Win | None = None  # see handles.py
    maps_memory = True  # false where a limit on address space leaves no room for the neighbours'
    parts: Sequence[int] = ()  # of a shared window: the address here of each rank's memory
    _new_counters: _NewCounters | None = None
    _counters: Allocation | None = None
    _counter_records: Sequence[int] = ()  # each rank's count, address and key

    def devices(self) -> DeviceRoute:
        with _lock:
            if not self.device_route:
                self.device_route = DeviceRoute(self.team, self.number, bool(self.choice) and self.choice.plan.ipc)
            return self.device_route

    def attach_device(self, attachments: Attachments, buffer: DeviceBuffer) -> None:
        self.devices().expose(buffer.address, buffer.nbytes)
        try:
            attachments.attach(buffer.address, buffer.address, buffer.nbytes, ON_DEVICE, buffer)
        except BaseException:
            self.devices().withdraw(buffer.address)
            raise

    def connect_device(self, rank: int) -> PrimitiveEndpoint:
        return PrimitiveEndpoint(rank, self.devices())

    def connect(self, rank: int) -> Peer:
        record, dynamic = self.records.of(rank), self.flavor == MPI.WIN_FLAVOR_DYNAMIC
        control = self._here(rank, record.control) if self._maps_words(rank) else 0
        memory = self._mapped_at(rank, record)
        # Nothing would keep a region attached while `cma` copies, unless its table is mapped.
        wants_direct = memory is None and (control != 0 or not dynamic)
        endpoint, direct = selection.endpoints(self.team, self.choice.plan, self.carrier, rank, wants_direct)
        peer = Peer(
            rank,
            words.Words(control, endpoint, record.control, record.control_key, self.team, self.control),
            endpoint,
            direct,
        )
        peer.on_device = record.home == Home.DEVICE
        peer.set_memory(
            record.size, record.unit, record.address, record.address if peer.on_device else record.key, memory
        )
        if dynamic:
            heap = self.team.process(rank).heap if control and rank != self.team.rank else None
            peer.regions = Regions(control and control + _ANCHOR, heap)
        self._give_counters(peer)
        return peer

    def serve_gate(self) -> None:
        """Let other hosts reach this host's gate through this rank."""
        first = self.team.neighbours[0]
        exposures.redirect_gate(self.control_key, self._here(first, self.records.of(first).control))

    def _maps(self, rank: int) -> bool:
        if rank == self.team.rank:
            return self.choice.plan.maps or not self.carrier
        return self.choice.plan.maps and self.team.is_near(rank)

    def _maps_words(self, rank: int) -> bool:
        return self._maps(rank) and not self.carrier

    def _here(self, rank: int, address: int) -> int:
        if rank == self.team.rank:
            return address
        segment = self.team.map(rank, address)
        self.segments.add(segment)
        return address + segment.shift

    def _mapped_at(self, rank: int, record: Record) -> int | None:
        if not self._maps(rank) or self.flavor == MPI.WIN_FLAVOR_DYNAMIC or record.home == Home.DEVICE:
            return None
        if self.parts:
            return self.parts[rank]
        if rank == self.team.rank or not record.size:
            return record.address
        return self._here(rank, record.address) if record.home == Home.HEAP and self.maps_memory else None

    def _view_of(self, rank: int, record: Record) -> View:
        """A neighbour's memory in its heap, which stays allocated while the view lives, past `Free`."""
        memory, control = self.team.map(rank, record.address), self.team.map(rank, record.control)
        pins = record.control + control.shift + _PINS
        return View(record.address + memory.shift, record.size, (memory, control), pins)

    def shared_query(self, rank: int) -> tuple[View, int]:
        if self.flavor == MPI.WIN_FLAVOR_DYNAMIC:
            raise Error(MPI.ERR_RMA_FLAVOR, "a dynamic window has no memory to query")
        if rank == MPI.PROC_NULL:
            rank = next((rank for rank, size in enumerate(self.records.column("size")) if size), 0)
        if not 0 <= rank < self.team.size:
            raise Error(MPI.ERR_RANK, f"rank {rank} is not among the window's ranks 0..{self.team.size - 1}")
        record = self.records.of(rank)
        if rank == self.team.rank and not self.on_device:
            return self.memory, record.unit
        if self.parts:
            return View(self.parts[rank], record.size, self.memory), record.unit
        if not (record.size and record.home == Home.HEAP and self.maps_memory and self._maps(rank)):
            return NOTHING, record.unit
        return self.views.get(rank) or self.views.setdefault(rank, self._view_of(rank, record)), record.unit

    def ranks_of(self, group: MPI.Group) -> tuple[int, ...]:
        whole = self.team.comm.Get_group()
        ranks = group.Translate_ranks(None, whole) if group.size else []
        whole.Free()
        if MPI.UNDEFINED in ranks:
            raise Error(MPI.ERR_GROUP, f"member {ranks.index(MPI.UNDEFINED)} of the group is not a rank of the window")
        return tuple(ranks)

    def set_counters(self, window: Window, count: int) -> None:
        """Collective: replace the notification counters. After an interrupt, this goes on where it was."""
        self._new_counters = new = self._new_counters or self._offer_counters(window, count)
        failed = new.exchange.wait() >= 0
        with Deferral(), window.peers.counter_guard:
            self._new_counters = None
            if failed:
                exposures.withdraw(new.key)
                raise_together(self.team.comm, new.failure)
            exposures.withdraw(self.counter_key)
            _replaced, self._counters, self.counter_key = self._counters, new.block, new.key
            self._counter_records = []
            try:
                self._counter_records = self._with_carrier_keys(new.exchange.rows())
            finally:
                for peer in window.peers.touched:
                    self._give_counters(peer)

    def _offer_counters(self, window: Window, count: int) -> _NewCounters:
        try:
            if not 0 <= operator.index(count) <= _MOST_COUNTERS:
                allowed = "negative" if count < 0 else f"more than {_MOST_COUNTERS}"
                raise Error(MPI.ERR_ARG, f"the number of notification counters {count} is {allowed}")
            window.finish()
            block = capacity.allocate(operations.counters_size(count))
            key = exposures.expose_words(block.address, block.size)
        except (MPI.Exception, MemoryError, TypeError) as error:
            return _NewCounters(Exchange(self.team, self.number, True, (0, 0, 0)), None, 0, error)
        return _NewCounters(Exchange(self.team, self.number, False, (count, block.address, key)), block, key, None)

    def _with_carrier_keys(self, rows: array[int]) -> array[int]:
        carrier, block = self.carrier, self._counters
        if carrier and block:
            key = agree(self.team.comm, lambda: carrier.expose(COUNTERS, block.address, block.size))
            rows[2::3] = gather(self.team.comm, [key])
        return rows

    def _give_counters(self, peer: Peer) -> None:
        peer.counter_count = 0
        if self._counter_records:
            count, address, key = self._counter_records[3 * peer.rank : 3 * peer.rank + 3]
            mapped = self._here(peer.rank, address) if self._maps_words(peer.rank) else 0
            peer.counters = words.Words(mapped, peer.endpoint, address, key, self.team, self._counters)
            peer.counter_count = count
