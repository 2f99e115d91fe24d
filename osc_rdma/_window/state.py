"""How a window reaches each peer: its memory, its counters and its devices."""

from __future__ import annotations

import array
import itertools
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mpi4py import MPI

from osc_rdma._memory.heap import Allocation
from osc_rdma._memory.view import View
from osc_rdma._protocol import words
from osc_rdma._protocol.attachments import ON_DEVICE, Attachments
from osc_rdma._protocol.peers import Peer
from osc_rdma._protocol.regions import Regions
from osc_rdma._system.errors import Error
from osc_rdma._transports import selection
from osc_rdma._transports.carrier import COUNTERS
from osc_rdma._transports.cuda.arrays import DeviceBuffer
from osc_rdma._transports.cuda.route import DeviceRoute
from osc_rdma._transports.messages import exposures
from osc_rdma._transports.primitive import PrimitiveEndpoint
from osc_rdma._transports.team import agree
from osc_rdma._window import operations
from osc_rdma._window.epochs import Window
from osc_rdma._window.holdings import NOTHING, Holdings
from osc_rdma._window.records import Home

if TYPE_CHECKING:
    from osc_rdma._window.records import Record

_ANCHOR, _PINS = words.anchor_offset(), words.pins_offset()
_lock = threading.RLock()


class State(Holdings):
    name = ""
    stand_in: MPI.Win | None = None  # see handles.py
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

    def _maps(self, rank: int) -> bool:
        if rank == self.team.rank:
            return self.choice.plan.maps or not self.carrier
        return self.choice.plan.maps and self.team.is_near(rank)

    def _maps_words(self, rank: int) -> bool:
        return self._maps(rank) and not self.carrier

    def _here(self, rank: int, address: int) -> int:
        try:
            return address if rank == self.team.rank else address + self.team.process(rank).heap.shift(address)
        except OSError as error:
            raise self.team.unreachable(rank, error) from None

    def _mapped_at(self, rank: int, record: Record) -> int | None:
        if not self._maps(rank) or self.flavor == MPI.WIN_FLAVOR_DYNAMIC or record.home == Home.DEVICE:
            return None
        if rank == self.team.rank or not record.size:
            return record.address
        return None if record.home == Home.PRIVATE else self._here(record.home, record.address + record.home_shift)

    def pinned_view(self, home: int, address: int, size: int) -> View:
        """Memory of this window in rank `home`'s heap, which stays allocated while the view lives, past `Free`."""
        if home == self.team.rank:
            return View(address, size, self.memory)
        control = self.records.of(home).control
        anywhere = self.records.of(home).address  # an empty part may lie just past the end of a segment
        return View(self._here(home, anywhere) + address - anywhere, size, None, self._here(home, control) + _PINS)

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
        if self.flavor != MPI.WIN_FLAVOR_SHARED and not (record.size and record.home >= 0 and self._maps(rank)):
            return NOTHING, record.unit
        return self.pinned_view(record.home, record.address + record.home_shift, record.size), record.unit

    def ranks_of(self, group: MPI.Group) -> tuple[int, ...]:
        whole = self.team.comm.Get_group()
        ranks = group.Translate_ranks(None, whole) if group.size else []
        whole.Free()
        if MPI.UNDEFINED in ranks:
            raise Error(MPI.ERR_GROUP, f"member {ranks.index(MPI.UNDEFINED)} of the group is not a rank of the window")
        return tuple(ranks)

    def set_counters(self, window: Window, count: int) -> None:
        """Collective: replace the notification counters."""
        blocks: list[Allocation] = []

        def allocate() -> None:
            if count < 0:
                raise Error(MPI.ERR_ARG, f"the number of notification counters {count} is negative")
            window.finish()
            blocks.append(Allocation(operations.counters_size(count)).reserve())

        def expose() -> tuple[int, int, int]:
            block = self._counters = blocks[0]
            exposures.withdraw(self.counter_key)
            self.counter_key = exposures.expose_words(block.address, block.size)
            key = self.carrier.expose(COUNTERS, block.address, block.size) if self.carrier else self.counter_key
            return count, block.address, key

        agree(self.team.comm, allocate)
        blocks += filter(None, [self._counters])  # until nothing is exposed there any more
        self._counter_records = []
        try:
            self._counter_records = array.array("q", itertools.chain.from_iterable(agree(self.team.comm, expose)))
        finally:
            for peer in window.peers.touched:
                self._give_counters(peer)

    def _give_counters(self, peer: Peer) -> None:
        peer.counter_count = 0
        if self._counter_records:
            count, address, key = self._counter_records[3 * peer.rank : 3 * peer.rank + 3]
            mapped = self._here(peer.rank, address) if self._maps_words(peer.rank) else 0
            peer.counters = words.Words(mapped, peer.endpoint, address, key, self.team, self._counters)
            peer.counter_count = count
