"""The public contract of a transport in Python. adapter.py makes one a transport like any other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from mpi4py import MPI


class Transport:
    """Moves bytes between the ranks of one window. Everything else that a window does is built on these calls.

    An address is one of the target's process, and its key is what the target's `register` returned. No two calls on
    one instance run at the same time, but any thread may make them. A transport reaches every rank of the window, the
    caller included, and serves its peers without help from the program.

    A call on a rank may raise `BlockingIOError` if it has done nothing for lack of resources: it is repeated after a
    flush. `ConnectionError` says that the target is lost. Any other `OSError` fails the operation.
    """

    #: The name in `OSC_RDMA_TRANSPORTS`.
    name: ClassVar[str]
    #: The highest that reaches is chosen. With a negative priority, a transport is used only where it is named.
    priority: ClassVar[int] = 0

    #: Powers of two, up to 4096, that divide both addresses and the size of each get and each put.
    get_alignment = 1
    put_alignment = 1
    #: The most bytes in one get or put.
    max_fragment = 1 << 30
    #: Whether the origin's buffers must be registered too. They then go through a registered pool.
    registers_origin = False

    @classmethod
    def unreachable(cls, hosts: Sequence[str]) -> str | None:
        """Why this process can't use the transport in a window whose ranks run on `hosts`; None if it can.

        `hosts` has an opaque name for each rank, which is the same for ranks of one host.
        """
        return None

    def __init__(self, comm: MPI.Intracomm) -> None:
        """Collective, once for each window. `comm` has the window's ranks, and may be used during this call only."""

    def connect(self, rank: int) -> None:
        """Called once, before the first operation on `rank`."""

    def register(self, address: int, size: int) -> int:
        """Open whole pages of this process to peers, or raise `OSError`. Ranges may overlap.

        Return a key from 1 to 2**63 - 1; or always 0, if the transport needs none. Only with keys does `Detach` wait
        for accesses that are under way, which costs each access to a dynamic window three more atomics.
        """
        return 0

    def deregister(self, key: int) -> None:
        """End one registration."""

    def put(self, rank: int, source: memoryview, address: int, key: int) -> None:
        """Begin a write. `source` stays valid until the flush."""
        raise NotImplementedError

    def get(self, rank: int, result: memoryview, address: int, key: int) -> None:
        """Begin a read. `result` stays valid until the flush."""
        raise NotImplementedError

    def fetch_add(self, rank: int, address: int, key: int, value: int) -> int:
        """Add to an aligned, signed 64-bit word, wrapping around, and return its old value.

        This and `compare_swap` are complete when they return, and atomic with each other.
        """
        raise NotImplementedError

    def compare_swap(self, rank: int, address: int, key: int, expected: int, value: int) -> int:
        """Store `value` in such a word if it holds `expected`, and return its old value.

        With a `put_alignment` above 1 this writes the edges of puts, so it must be atomic with all writes to the word.
        """
        raise NotImplementedError

    def flush(self, rank: int) -> None:
        """Return when all puts and gets begun on `rank` are complete, at both ends. Until then they have no order."""

    def close(self) -> None:
        """Called when all ranks are done with the window, or its creation has failed, after the last `deregister`.

        It may wait for the other ranks only if the constructor succeeds on all of them or on none.
        """
