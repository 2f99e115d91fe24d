"""Transfers between buffers, without windows or epochs.

A rank exposes a buffer and sends its descriptor by any means. Whoever holds that can put and get.
"""

from __future__ import annotations

import functools
import operator
import secrets
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mpi4py import MPI

from osc_rdma._core.collective import collective_call
from osc_rdma._core.regions.attachments import Attachments
from osc_rdma._core.sync.notify import Counters, Doorbell
from osc_rdma._core.window_spec import default_spec
from osc_rdma._diagnosis.domains import create_domain
from osc_rdma._direct.channel import Channel, Order, Transfer, stale
from osc_rdma._direct.descriptor import Descriptor, Flag, bytes_of
from osc_rdma._direct.registry import Callback, Entry, Registry
from osc_rdma._system.errors import Error
from osc_rdma._system.package_lock import locked_methods, unlocked
from osc_rdma._system.worker import Worker
from osc_rdma._team.agreement import agree, gather
from osc_rdma._team.rpc import Rpc
from osc_rdma._team.team import private_copy

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["Context", "Descriptor", "Exposure", "Transfer"]


@locked_methods
class Exposure:
    """A buffer that the holders of `descriptor` can reach, until `close`."""

    def __init__(self, context: Context, descriptor: Descriptor) -> None:
        self._context, self._descriptor = context, descriptor

    @property
    def descriptor(self) -> Descriptor:
        return self._descriptor

    def close(self) -> None:
        """Make the descriptor stale. On return no transfer touches the buffer, and its callbacks have run."""
        self._context._withdraw(self._descriptor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


@locked_methods
class Context:
    """The ranks that exchange descriptors. Making one is collective.

    With `allow_allocate`, this rank runs a thread that serves its peers' `allocate` and `free`.
    """

    def __init__(self, comm: MPI.Intracomm = MPI.COMM_WORLD, *, allow_allocate: bool = False) -> None:
        with collective_call(comm):
            self._open(comm, allow_allocate)

    def _open(self, comm: MPI.Intracomm, allow_allocate: bool) -> None:
        domain = create_domain(comm, default_spec(MPI.WIN_FLAVOR_DYNAMIC, 0, drains=True), hides_offsets=True)
        self._domain, self._team, counters = domain, domain.team, Counters(domain)

        def introduce() -> tuple[int, bool]:
            if allow_allocate:
                self._require_threads("allow_allocate")
            return secrets.randbits(31), bool(allow_allocate)

        try:
            counters.replace(1)
            rows = gather(comm, agree(comm, introduce))
        except MPI.Exception:
            self._close_domain()
            raise
        self._name, self._allow_allocate, self._comm = rows[0], rows[1::2], private_copy(comm)
        self._registry = Registry(Attachments(domain), comm.rank, self._name)
        self._worker = Worker(self._team, "callbacks")
        self._rpc = Rpc(self._team, self._comm, self._answer, Doorbell(counters))
        self._channels: dict[int, Channel] = {}
        if allow_allocate:
            self._rpc.listen()

    def expose(self, buffer: Any, *, on_filled: Callback | None = None, on_read: Callback | None = None) -> Exposure:
        """Let peers reach a contiguous buffer, which is kept alive meanwhile. A read-only one allows only gets.

        `on_filled(rank, offset, nbytes)` is called after each put into it, and `on_read` after each get from it.
        """
        self._require_open()
        memory, readonly = bytes_of(buffer, writable=False)
        for name, callback in (("on_filled", on_filled), ("on_read", on_read)):
            if callback is not None:
                self._require_callable(name, callback)
                self._rpc.listen()
        return Exposure(self, self._registry.add(Entry(memory, on_filled, on_read), Flag.READONLY if readonly else 0))

    def put(self, descriptor: Descriptor, source: Any, offset: int = 0) -> None:
        """Write all of `source` at byte `offset` of the exposed buffer. On return, it is there."""
        self._add(True, descriptor, source, offset, None)[0].wait()

    def get(self, descriptor: Descriptor, result: Any, offset: int = 0) -> None:
        """Fill `result` from byte `offset` of the exposed buffer on."""
        self._add(False, descriptor, result, offset, None)[0].wait()

    def put_async(
        self,
        descriptor: Descriptor,
        source: Any,
        offset: int = 0,
        *,
        on_done: Callable[[Transfer], object] | None = None,
    ) -> Transfer:
        """Begin a `put`. Leave `source` alone until the transfer is complete, or `on_done(transfer)` is called."""
        return self._leave(*self._add(True, descriptor, source, offset, on_done))

    def get_async(
        self,
        descriptor: Descriptor,
        result: Any,
        offset: int = 0,
        *,
        on_done: Callable[[Transfer], object] | None = None,
    ) -> Transfer:
        """Begin a `get`. `result` is filled once the transfer is complete, or `on_done(transfer)` is called."""
        return self._leave(*self._add(False, descriptor, result, offset, on_done))

    def fence(self) -> None:
        """Make later transfers to each peer take effect after the earlier ones to that peer. This does not wait."""
        self._require_open()
        for channel in list(self._channels.values()):
            channel.fence()

    def quiet(self) -> None:
        """Complete this rank's transfers, and wait for the callbacks that are due here.

        Raise the first error of a callback or of a transfer that nobody has seen yet.
        """
        self._require_open()
        self._wait()
        self._report()

    def allocate(self, rank: int, nbytes: int) -> Descriptor:
        """Make `rank` expose that many new bytes, all zero, until `free`."""
        self._require_open()
        rank, nbytes = operator.index(rank), operator.index(nbytes)
        if not 0 <= rank < self._team.size:
            raise Error(MPI.ERR_RANK, f"rank {rank} is not among the context's ranks 0..{self._team.size - 1}")
        if not 0 <= nbytes < 1 << 63:
            raise Error(MPI.ERR_SIZE, f"the size {nbytes} is negative, or does not fit in 64 bits")
        descriptor: Descriptor = self._ask(rank, "allocate", nbytes)
        return descriptor

    def free(self, descriptor: Descriptor) -> None:
        """End an `allocate` of any rank, once this rank's transfers to its owner are complete."""
        self._check(descriptor)
        if not descriptor._flags & Flag.ALLOCATED:
            raise Error(MPI.ERR_ARG, f"the memory is not from `allocate`: only rank {descriptor.rank} can close it")
        self._channel(descriptor.rank).complete()
        self._ask(descriptor.rank, "free", descriptor)

    def memory(self, descriptor: Descriptor) -> memoryview:
        """The bytes that a descriptor of this very rank names, without a copy."""
        self._check(descriptor)
        if descriptor.rank != self._team.rank:
            raise Error(MPI.ERR_RANK, f"the memory is on rank {descriptor.rank}, and this is rank {self._team.rank}")
        if not (entry := self._registry.entries.get(descriptor)):
            raise stale(descriptor)
        view = memoryview(entry.memory)
        return view.toreadonly() if descriptor._flags & Flag.READONLY else view

    def close(self) -> None:
        """Collective: complete all transfers and callbacks, and end all exposures. Raise what `quiet` would."""
        if self._domain.is_freed:
            return
        if self._worker.is_current():
            raise Error(MPI.ERR_RMA_SYNC, "a callback cannot close its context")
        self._wait_everywhere()
        self._rpc.stop()
        self._worker.stop()
        self._registry.clear()
        self._close_domain()
        try:
            agree(self._comm, self._report)
        finally:
            self._comm.Free()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:  # the other ranks may not have failed, and waiting for them would hide the error
            self.close()

    def _close_domain(self) -> None:
        self._domain.agree_to_close(self._domain.require_open)
        self._domain.close("the context is closed")

    def _require_open(self) -> None:
        if self._domain.closed:
            raise Error(MPI.ERR_WIN, "the context is closed, or belongs to the parent of this process")

    def _require_threads(self, name: str) -> None:
        if not self._team.threaded:
            raise Error(MPI.ERR_UNSUPPORTED_OPERATION, f"{name} needs a thread, and so MPI.THREAD_MULTIPLE")

    def _require_callable(self, name: str, callback: object) -> None:
        if not callable(callback):
            raise TypeError(f"{name} must be callable, not {type(callback).__name__}")
        self._require_threads(name)

    def _check(self, descriptor: Descriptor) -> None:
        self._require_open()
        if not isinstance(descriptor, Descriptor):
            raise TypeError(f"a Descriptor is required, not {type(descriptor).__name__}")
        if descriptor._context != self._name:
            raise Error(MPI.ERR_RMA_RANGE, "the descriptor belongs to another context")

    def _channel(self, rank: int) -> Channel:
        channels = self._channels
        return channels.get(rank) or channels.setdefault(
            rank, Channel(self._domain, rank, self._announce, self._worker.submit)
        )

    def _add(
        self, is_put: bool, descriptor: Descriptor, buffer: Any, offset: int, on_done: Callable[[Transfer], Any] | None
    ) -> tuple[Transfer, bool]:
        """Return the transfer, and whether something is due once it is complete or has begun."""
        self._check(descriptor)
        if on_done is not None:
            self._require_callable("on_done", on_done)
        memory, offset = bytes_of(buffer, not is_put)[0], operator.index(offset)
        if not 0 <= offset <= descriptor.nbytes - memory.size:
            asked = f"bytes {offset}..{offset + memory.size}"
            raise Error(MPI.ERR_RMA_RANGE, f"{asked} lie outside rank {descriptor.rank}'s {descriptor.nbytes} bytes")
        if is_put and descriptor._flags & Flag.READONLY:
            raise Error(MPI.ERR_ACCESS, f"the buffer that rank {descriptor.rank} has exposed is read-only")
        channel, order = self._channel(descriptor.rank), Order(is_put, descriptor, offset, memory)
        transfer = Transfer(channel, order, on_done)
        return transfer, not channel.add(transfer) or on_done is not None or order.is_watched()

    def _leave(self, transfer: Transfer, is_awaited: bool) -> Transfer:
        """See that the transfer, and whatever awaits it, goes on without the caller."""
        channel = transfer._channel
        channel.push()
        if is_awaited and transfer._order:
            if self._team.threaded:
                self._worker.submit(functools.partial(channel.complete, transfer))
            else:
                channel.complete(transfer)
        return transfer

    def _announce(self, order: Order) -> None:
        if order.is_watched():
            news = "filled" if order.is_put else "read"
            self._rpc.tell(order.descriptor.rank, news, order.descriptor, order.offset, order.buffer.size)

    def _ask(self, rank: int, *content: Any) -> Any:
        if rank == self._team.rank:
            try:
                return self._answer(rank, *content)
            except MemoryError as error:
                raise Error(MPI.ERR_NO_MEM, str(error)) from None
        if not self._allow_allocate[rank]:
            raise Error(MPI.ERR_ACCESS, f"rank {rank} has made its Context without allow_allocate=True")
        return self._rpc.ask(rank, *content)

    def _answer(self, sender: int, subject: str, about: Any, *details: int) -> Descriptor | None:
        if subject == "allocate":
            return self._registry.allocate(about)
        if subject == "free":
            self._registry.free(about)
        elif entry := self._registry.entries.get(about):
            callback = entry.on_filled if subject == "filled" else entry.on_read
            assert callback
            self._worker.submit(functools.partial(unlocked(callback), sender, *details))
        return None

    def _withdraw(self, descriptor: Descriptor) -> None:
        if not self._domain.closed and self._registry.withdraw(descriptor):
            watched = descriptor._flags & (Flag.ON_FILLED | Flag.ON_READ)
            try:
                if watched:
                    self._rpc.drain()
            finally:
                del self._registry.entries[descriptor]
            if watched:
                self._worker.drain()

    def _wait(self) -> None:
        for channel in list(self._channels.values()):
            channel.complete()
        self._rpc.drain()
        self._worker.drain()

    def _wait_everywhere(self) -> None:
        """Collective. Callbacks may begin transfers that have callbacks, so go on until a round changes nothing."""
        previous = None
        while True:
            self._wait()
            counts = self._rpc.sent, self._rpc.handled, self._worker.submitted
            table = gather(self._comm, counts, self._team)
            totals = [sum(table[column :: len(counts)]) for column in range(len(counts))]
            if totals == previous and totals[0] == totals[1]:
                return self._wait()
            previous = totals

    def _report(self) -> None:
        self._worker.report()
        for channel in list(self._channels.values()):
            if failed := list(channel.failed):
                channel.failed.clear()
                failed[0].wait()
