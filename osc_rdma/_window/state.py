"""What a window holds at one rank, from its creation to `Free`, and how it reaches each peer."""

from __future__ import annotations

import array
import atexit
import ctypes
import os
import threading
from typing import NamedTuple

from mpi4py import MPI

from osc_rdma._memory.heap import Allocation
from osc_rdma._memory.view import View, is_pinned
from osc_rdma._protocol import words
from osc_rdma._protocol.attachments import ON_DEVICE, Attachments
from osc_rdma._protocol.locks import Locks
from osc_rdma._protocol.peers import Accumulates, Peer, Peers
from osc_rdma._protocol.regions import Regions
from osc_rdma._system.errors import Error
from osc_rdma._transports import selection
from osc_rdma._transports.carrier import COUNTERS, Carrier
from osc_rdma._transports.cuda.arrays import DeviceBuffer
from osc_rdma._transports.cuda.route import DeviceRoute
from osc_rdma._transports.messages import exposures
from osc_rdma._transports.primitive import PrimitiveEndpoint
from osc_rdma._transports.team import Agreement, Team, agree
from osc_rdma._window import hints, operations
from osc_rdma._window.epochs import Window

FAILED = -1
PRIVATE, DEVICE = -1, -2  # in place of a home
_NOTHING = View(0, 0, None)
_ACCUMULATES = {"auto": Accumulates.IN_PLACE, "fragments": Accumulates.FRAGMENTS, "native": Accumulates.NATIVE}
_ANCHOR, _PINS = words.anchor_offset(), words.pins_offset()

# Peers may use a window that this rank has dropped, so only `Free` ends it. Garbage collection starts no collective.
_live: set[Window] = set()
_lock = threading.RLock()
_pinned: list[tuple[Allocation, object]] = []  # the control block and memory of freed windows that peers still view


class Record(NamedTuple):
    """What every rank knows of every other."""

    terms: int = FAILED  # a digest of the flavor and of the hints that must agree
    size: int = 0
    unit: int = 1
    address: int = 0
    key: int = 0
    home: int = PRIVATE  # the rank whose heap holds the memory, at `home_address`
    home_address: int = 0
    control: int = 0
    control_key: int = 0
    apart: int = 0
    alignment: int = 0


_WIDTH, _COLUMNS = len(Record._fields), {name: index for index, name in enumerate(Record._fields)}


class State:
    control: Allocation
    records: array.array[int]  # of all ranks, one after the other
    plan: selection.Plan
    hints: dict[str, str]

    def __init__(self, team: Team, flavor: int) -> None:
        self.team, self.flavor, self.number = team, flavor, team.retain()
        self.memory, self.unit, self.name = _NOTHING, 1, ""
        self.block: Allocation | None = None
        self.keys: list[int] = []
        self.carrier: Carrier | None = None
        self.stand_in: MPI.Win | None = None  # see handles.py
        self._devices: DeviceRoute | None = None
        self._counters: Allocation | None = None
        self._counter_key = 0
        self._counter_records: list[tuple[int, int, int]] = []  # each rank's count, address and key
        self._freeing: tuple[Agreement, MPI.Exception | None] | None = None

    def record(self, rank: int) -> Record:
        return Record._make(self.records[rank * _WIDTH : (rank + 1) * _WIDTH])

    def column(self, name: str) -> array.array[int]:
        return self.records[_COLUMNS[name] :: _WIDTH]

    def set_column(self, name: str, values: list[int]) -> None:
        self.records[_COLUMNS[name] :: _WIDTH] = array.array("q", values)

    def open(self, careful: bool) -> Window:
        team, carrier, plan = self.team, self.carrier, self.plan
        accumulates = _ACCUMULATES[self.hints[hints.ACCUMULATE]]
        peers = Peers(
            team.rank, team.size, self._connect, self._connect_device, team, accumulates, carrier is not None, careful
        )
        attachments = None
        if self.flavor == MPI.WIN_FLAVOR_DYNAMIC:
            registrations = carrier.registrations if carrier else None
            private_allowed = len(team.neighbours) == 1 or plan.cma or plan.near is not None
            attachments = Attachments(peers, self.control.address + _ANCHOR, registrations, private_allowed)
        if self._devices:
            self._devices.allows_ipc = plan.ipc
        window = Window(peers, Locks(peers, team.threaded or not carrier), attachments, self)
        _live.add(window)
        return window

    @property
    def on_device(self) -> bool:
        return isinstance(self.memory.owner, DeviceBuffer)

    @property
    def host_size(self) -> int:
        """How much of the memory the transports of host memory may touch."""
        return 0 if self.on_device else self.memory.size

    def devices(self) -> DeviceRoute:
        with _lock:
            if not self._devices:
                self._devices = DeviceRoute(self.team, self.number, hasattr(self, "plan") and self.plan.ipc)
            return self._devices

    def attach_device(self, attachments: Attachments, buffer: DeviceBuffer) -> None:
        self.devices().expose(buffer.address, buffer.nbytes)
        try:
            attachments.attach(buffer.address, buffer.address, buffer.nbytes, ON_DEVICE, buffer)
        except BaseException:
            self.devices().withdraw(buffer.address)
            raise

    def _connect_device(self, rank: int) -> PrimitiveEndpoint:
        return PrimitiveEndpoint(rank, self.devices())

    def _connect(self, rank: int) -> Peer:
        record, dynamic = self.record(rank), self.flavor == MPI.WIN_FLAVOR_DYNAMIC
        control = self._here(rank, record.control) if self._maps_words(rank) else 0
        memory = self._mapped_at(rank, record)
        # Nothing would keep a region attached while `cma` copies, unless its table is mapped.
        wants_direct = memory is None and (control != 0 or not dynamic)
        endpoint, direct = selection.endpoints(self.team, self.plan, self.carrier, rank, wants_direct)
        peer = Peer(
            rank,
            words.Words(control, endpoint, record.control, record.control_key, self.team, self.control),
            endpoint,
            direct,
        )
        peer.on_device = record.home == DEVICE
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
            return self.plan.maps or not self.carrier
        return self.plan.maps and self.team.is_near(rank)

    def _maps_words(self, rank: int) -> bool:
        return self._maps(rank) and not self.carrier

    def _here(self, rank: int, address: int) -> int:
        try:
            return address if rank == self.team.rank else address + self.team.process(rank).heap.shift(address)
        except OSError as error:
            raise self.team.unreachable(rank, error) from None

    def _mapped_at(self, rank: int, record: Record) -> int | None:
        if not self._maps(rank) or self.flavor == MPI.WIN_FLAVOR_DYNAMIC or record.home == DEVICE:
            return None
        if rank == self.team.rank or not record.size:
            return record.address
        return None if record.home == PRIVATE else self._here(record.home, record.home_address)

    def pinned_view(self, home: int, address: int, size: int) -> View:
        """Memory of this window in rank `home`'s heap, which stays allocated while the view lives, past `Free`."""
        if home == self.team.rank:
            return View(address, size, self.memory)
        control = self.record(home).control
        anywhere = self.record(home).address  # an empty part may lie just past the end of a segment
        return View(self._here(home, anywhere) + address - anywhere, size, None, self._here(home, control) + _PINS)

    def shared_query(self, rank: int) -> tuple[View, int]:
        if self.flavor == MPI.WIN_FLAVOR_DYNAMIC:
            raise Error(MPI.ERR_RMA_FLAVOR, "a dynamic window has no memory to query")
        if rank == MPI.PROC_NULL:
            rank = next((rank for rank, size in enumerate(self.column("size")) if size), 0)
        if not 0 <= rank < self.team.size:
            raise Error(MPI.ERR_RANK, f"rank {rank} is not among the window's ranks 0..{self.team.size - 1}")
        record = self.record(rank)
        if rank == self.team.rank and not self.on_device:
            return self.memory, record.unit
        if self.flavor != MPI.WIN_FLAVOR_SHARED and not (record.size and record.home >= 0 and self._maps(rank)):
            return _NOTHING, record.unit
        return self.pinned_view(record.home, record.home_address, record.size), record.unit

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
            exposures.withdraw(self._counter_key)
            self._counter_key = exposures.expose_words(block.address, block.size)
            key = self.carrier.expose(COUNTERS, block.address, block.size) if self.carrier else self._counter_key
            return count, block.address, key

        agree(self.team.comm, allocate)
        blocks += filter(None, [self._counters])  # until nothing is exposed there any more
        self._counter_records = []
        try:
            self._counter_records = agree(self.team.comm, expose)
        finally:
            for peer in window.peers.touched:
                self._give_counters(peer)

    def _give_counters(self, peer: Peer) -> None:
        peer.counter_count = 0
        if self._counter_records:
            count, address, key = self._counter_records[peer.rank]
            mapped = self._here(peer.rank, address) if self._maps_words(peer.rank) else 0
            peer.counters = words.Words(mapped, peer.endpoint, address, key, self.team, self._counters)
            peer.counter_count = count

    def agree_to_free(self, window: Window) -> None:
        """Collective: return when no rank uses the window any more; or raise on all, if one has an epoch open."""
        if not self._freeing:
            complaint = None
            try:
                window.check_free()
                if self._devices:
                    self._devices.let_go_of_all()
            except MPI.Exception as error:
                complaint = error
            self._freeing = Agreement(self.team, self.number, complaint is not None), complaint
        agreement, complaint = self._freeing
        rank = agreement.wait()
        self._freeing = None
        if rank is not None:
            raise complaint or Error(MPI.ERR_RMA_SYNC, f"rank {rank} has an epoch open, or an unfinished operation")

    def free(self, window: Window) -> None:
        self.release()
        window.discard()
        _live.discard(window)

    def withdraw(self) -> None:
        while self.keys:
            exposures.withdraw(self.keys.pop())

    def release(self) -> None:
        self.keys.append(self._counter_key)
        self.withdraw()
        if self.carrier:
            self.carrier.close()
        if self._devices:
            self._devices.close()
        self.team.release()
        with _lock:
            if hasattr(self, "control"):
                _pinned.append((self.control, self.memory))
            _pinned[:] = [entry for entry in _pinned if is_pinned(entry[0].address + _PINS)]


def _close_in_child() -> None:
    for window in _live:
        window.closed = "a forked child cannot use its parent's window"


os.register_at_fork(after_in_child=_close_in_child)
# Peers may go on using our memory until MPI is finalised, which is after the interpreter has freed its objects.
atexit.register(ctypes.pythonapi.Py_IncRef, ctypes.py_object((_live, _pinned)))
