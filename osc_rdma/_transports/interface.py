"""The one interface of all transports: what each declares, and how it makes registrations and endpoints.

The layers above choose and use a transport by its capabilities alone. endpoint.pxd has the calls that move bytes.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from osc_rdma._datatypes.elements import Element
    from osc_rdma._memory.device.foreign import DeviceBuffer
    from osc_rdma._memory.device.streams import Gpu
    from osc_rdma._memory.peer_heap import PeerSegment
    from osc_rdma._team.team import Team
    from osc_rdma._transports.endpoint import Endpoint


class Reach(enum.Enum):
    HOST = enum.auto()
    NETWORK = enum.auto()  # any rank; but it opens a port, so a job on one host uses it only where it is named
    ANY = enum.auto()


class Atomics(enum.Enum):
    NONE = enum.auto()
    PROCESSOR = enum.auto()  # atomic with those on mapped memory
    OWN = enum.auto()  # atomic only with each other, so they are the atomic domain of any window that uses them


@dataclass(frozen=True)
class Capabilities:
    reach: Reach
    atomics: Atomics = Atomics.NONE
    #: Its compare-and-swap covers only the low 16 bits of a word: enough for the accumulate lock on one host.
    narrow_swap: bool = False
    #: It reaches device memory, and no other.
    devices: bool = False
    #: It gives addresses for shareable memory, and has no endpoints.
    maps: bool = False
    #: The target runs requests in order: accumulates, notifications, and look-ups in its table of regions.
    applies: bool = False
    #: It has accumulates of its own, with only MPI's promises. They are used only where they are asked for.
    accumulates: bool = False
    #: Nothing may complete until the target calls MPI.
    needs_target: bool = False
    #: It takes transfers of any layout. If not, the core cuts them into fragments that obey the four limits below.
    strides: bool = True
    get_alignment: int = 1
    put_alignment: int = 1
    max_fragment: int = 1 << 62
    registers_origin: bool = False


class Role(enum.IntEnum):
    CONTROL = enum.auto()  # a window's control block
    COUNTERS = enum.auto()  # its notification counters
    DATA = enum.auto()  # its memory
    REGIONS = enum.auto()  # no bytes: whatever a dynamic window attaches later
    REGION = enum.auto()  # one such region, a block of their table, or an origin's buffer


class Memory(NamedTuple):
    role: Role
    address: int
    size: int
    control: int = 0  # the address of the window's control block, which has the accumulate locks and the regions


class Registration(NamedTuple):
    """Memory that a transport may touch, until `release`. Whoever holds this keeps the memory alive."""

    key: int  # what an endpoint must show to reach it; 0 if nothing
    release: Callable[[], object]
    #: What a network card must be shown, where that is another key; 0 if the card can't reach the memory.
    #: For `REGIONS` it may be `LENT`: the target then lends a key for each region, and `recall` takes it back.
    #: For device memory it is the address of its descriptor, which is a multiple of 64.
    rdma_key: int = 0


LENT = -1  # as in transfer.pxd
UNREGISTERED = Registration(0, lambda: None)


@dataclass(slots=True)
class DeviceMapping:
    """How this rank reaches one stretch of device memory. With no `gpu`, or with a `bounce`, its agent does."""

    gpu: Gpu | None = None
    shift: int = 0  # from the target's addresses to those on that GPU
    has_atomics: bool = False
    bounce: int = 0  # the target's address of our two slots in a buffer that is mapped in place of the memory
    slot: int = 0  # the size of each
    buffer: DeviceBuffer | None = None  # if the memory is this rank's own
    withdrawn: int = 0  # the address of a word that says so. Without one, the mapping holds for one transfer only
    reader: object = None  # while this lives, the target keeps the memory
    close: Callable[[], object] = lambda: None


class Accumulate(NamedTuple):
    """An accumulate with packed operands, as an endpoint in Python gets it."""

    operator: int  # an index into OPERATORS; past their end, compare-and-swap
    element: Element
    source: memoryview | None
    compare: memoryview | None
    result: memoryview | None
    may_repeat: bool  # blocks of the target may coincide


class Transport:
    """One instance serves a team. Calls that are not marked collective wait for no other rank."""

    name: str
    #: The highest that reaches is chosen. With a negative priority, a transport is used only where it is named.
    priority: int
    capabilities: Capabilities

    # Of a window's instance for device memory:
    own: dict[int, DeviceMapping]  # what it exposes, by descriptor
    withdrawn: list[Any]  # what `sweep` has yet to release
    memory_kinds: set[str]  # in MPI's words
    is_served = False  # a rank that sees the same devices as this one may need the agent

    def __init__(self, team: Team) -> None:
        self.team = team

    def refusal(self) -> str | None:
        """Why this process can't use the transport in its team; None if it may try."""
        return None

    def set_up(self) -> str | None:
        """Collective, when the team first chooses the transport: why it doesn't work, the same on all ranks."""
        return None

    def open(self, window: int, ruled_out: Collection[str]) -> Transport:
        """The instance for one window: this one, unless the transport has something to keep for each.

        With atomics of its own, this is collective, and so is registering or releasing anything but a `REGION`.
        """
        return self

    def register(self, memory: Memory) -> Registration:
        """The transports that a window uses together take each other's keys, so it registers with only one."""
        return UNREGISTERED

    def recall(self, key: int, base: int) -> None:
        """Return once no origin has a `LENT` key for a region that has been detached. It may be called again."""

    def remark(self) -> str | None:
        """For `--info`: what the transport runs on; or, if it has not been set up, why it was not preferred."""
        return None

    def map(self, rank: int, address: int) -> PeerSegment:
        raise NotImplementedError

    def endpoint(self, rank: int) -> Endpoint:
        """Raises OSError if this one rank is out of reach."""
        raise NotImplementedError

    def take_in(self, rank: int, messages: Endpoint | None) -> Endpoint:
        """Without atomics: as `endpoint`, but one that chooses between this transport and `messages`."""
        raise NotImplementedError

    def connect(self, rank: int) -> None:
        """Do now what the first operation on that rank would have to."""

    def serve_host_lock(self, control: Registration, address: int) -> None:
        """Where it `applies`: atomics on this control block's host lock go to the one in the block at `address`."""

    def check(self, rank: int) -> None:
        """During a long wait for that rank: raise if it is lost."""

    def search(self) -> None:
        """During a very long wait for any rank: look at some more of them, at a bounded cost. Raise if one is lost."""

    def expose(self, buffer: DeviceBuffer) -> Registration:
        """For device memory, in place of `register`."""
        raise NotImplementedError

    def map_device(self, rank: int, descriptor: int, gpu: Gpu | None, is_served: bool) -> DeviceMapping:
        """On `gpu`, if the caller has one in mind. `is_served`: the target's agent would do instead."""
        raise NotImplementedError

    def visible_devices(self) -> int:
        """A digest of those on which this rank would map device memory; 0 if it has yet to choose any."""
        raise NotImplementedError

    def sweep(self) -> None:
        """Release device memory that has been withdrawn, as far as the neighbours have let go of it."""

    def close(self) -> None:
        """End what `open` began, after the last release."""
