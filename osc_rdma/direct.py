"""Transfers between buffers, without windows or epochs.

A rank exposes a buffer and sends its descriptor by any means. Whoever holds that can put and get.
"""

from __future__ import annotations

import functools
import operator
import secrets
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from mpi4py import MPI

from osc_rdma._core.collective import collective_call
from osc_rdma._core.regions.attachments import Attachments
from osc_rdma._core.submit import put_or_get
from osc_rdma._core.sync.notify import Counters, Doorbell
from osc_rdma._core.window_spec import default_spec
from osc_rdma._diagnosis.domains import create_domain
from osc_rdma._direct import Callback, Descriptor, Entry, Flag, Registry, stale
from osc_rdma._memory.device.foreign import may_be_on_device
from osc_rdma._memory.view import View
from osc_rdma._system.errors import Error
from osc_rdma._system.guard import Guard
from osc_rdma._system.package_lock import locked_methods, unlocked
from osc_rdma._system.worker import Worker
from osc_rdma._team.agreement import agree, gather
from osc_rdma._team.rpc import Rpc
from osc_rdma._team.team import private_copy
from osc_rdma._transports.endpoint import Completion
from osc_rdma._window.arguments import view_of

__all__ = ["Context", "Descriptor", "Exposure", "Transfer"]

_MOST_UNFINISHED = 1024  # transfers to one peer
_OnDone = Callable[["Transfer"], object] | None


@locked_methods
class Transfer:
    """A put or a get that has been asked for.

    Those to one peer wait in a list, and are finished in its order. Puts have no order of their own, so one that
    follows a fence is held back until all that precede the fence are finished.
    """

    def __init__(
        self, context: Context, is_put: bool, descriptor: Descriptor, buffer: Any, offset: int, on_done: _OnDone = None
    ) -> None:
        context._check(descriptor)
        if on_done is not None:
            context._require_callable("on_done", on_done)
        memory, offset = _bytes_of(buffer, not is_put)[0], operator.index(offset)
        if not 0 <= offset <= descriptor.nbytes - memory.size:
            asked = f"bytes {offset}..{offset + memory.size}"
            raise Error(MPI.ERR_RMA_RANGE, f"{asked} lie outside rank {descriptor.rank}'s {descriptor.nbytes} bytes")
        if is_put and descriptor._flags & Flag.READONLY:
            raise Error(MPI.ERR_ACCESS, f"the buffer that rank {descriptor.rank} has exposed is read-only")
        self._context, self._descriptor, self._on_done = context, descriptor, on_done
        self._order: tuple[Any, ...] = is_put, descriptor.rank, descriptor._base + offset, memory  # until it has begun
        is_watched = descriptor._flags & (Flag.ON_FILLED if is_put else Flag.ON_READ)
        self._news = ("filled" if is_put else "read", descriptor, offset, memory.size) if is_watched else ()
        self._completion: Completion | None = None  # while it is under way
        self._error: MPI.Exception | None = None
        self._queue, self._fences = context._unfinished[descriptor.rank], context._fences
        self._guard, self._is_finished = Guard(context._team), False
        is_held = self._finish_arrived() < self._fences
        with self._guard:
            if not is_held:
                self._begin()
            if self._error is not None:
                raise self._error
            self._queue.append(self)

    def wait(self) -> None:
        """Return once the data has arrived, or raise the reason why it never will."""
        self._complete()
        if self._error is not None:
            self._context._failed[self._descriptor.rank].pop(self, None)
            raise self._error

    def _leave(self) -> Transfer:
        """See that the transfer, and whatever awaits it, goes on without the caller."""
        if self._queue[:1] == [self]:
            self._finish_arrived()
        if not self._is_finished and (self._order or self._news or self._on_done is not None):
            if self._context._team.threaded:
                self._context._worker.submit(self._complete)
            else:
                self._complete()
        return self

    def _begin(self) -> None:
        try:
            self._completion = put_or_get(self._context._domain, *self._order)
            self._completion.push()
        except MPI.Exception as error:
            self._fail(error)
        self._order = ()

    def _fail(self, error: MPI.Exception) -> None:
        self._error = stale(self._descriptor) if error.Get_error_class() == MPI.ERR_RMA_RANGE else error

    def _finish_arrived(self) -> int:
        """Wait only if the list is full. Return how many fences precede the oldest transfer that is left."""
        while oldest := self._queue[:1]:
            completion = oldest[0]._completion
            if len(self._queue) >= _MOST_UNFINISHED:
                _complete_all(self._queue)
            elif completion and completion.test():
                oldest[0]._finish()
            else:
                return oldest[0]._fences
        return self._fences

    def _complete(self) -> None:
        """With all earlier transfers to its peer."""
        while not self._is_finished:
            for oldest in self._queue[:1]:
                oldest._finish()

    def _finish(self) -> None:
        """Of the oldest in the list. If it was held back, it begins with all others that follow the same fence."""
        for held in self._queue[:] if self._order else ():
            if held._order and held._fences <= self._fences:
                with held._guard:
                    if held._order:
                        held._begin()
        with self._guard:
            if self._is_finished:
                return
            try:
                if self._completion and self._error is None:
                    self._completion.wait()
                    if self._news:
                        self._context._rpc.tell(self._descriptor.rank, *self._news)
            except MPI.Exception as error:
                self._fail(error)
            if self._error is not None:
                self._context._failed[self._descriptor.rank][self] = None
            if self._on_done is not None:  # queued first, so that whoever sees it finished can wait for its callback
                self._context._worker.submit(functools.partial(unlocked(self._on_done), self))
            self._completion, self._on_done, self._is_finished = None, None, True
            self._queue.remove(self)


def _bytes_of(buffer: Any, writable: bool) -> tuple[View, bool]:
    """A view that holds the buffer's memory, and whether that is read-only."""
    if buffer is None or may_be_on_device(buffer):
        raise TypeError(f"a buffer in host memory is required, not {type(buffer).__name__}")
    try:
        return view_of(buffer), False
    except (BufferError, ValueError):
        if writable:
            raise
    held = MPI.buffer.frombuffer(buffer, readonly=True)
    return View(held.address, held.nbytes, held), True


def _complete_all(queue: list[Transfer]) -> None:
    for newest in queue[-1:]:
        newest._complete()


@locked_methods
class Exposure(AbstractContextManager["Exposure"]):
    """A buffer that the holders of `descriptor` can reach, until `close`."""

    def __init__(self, context: Context, descriptor: Descriptor) -> None:
        self._context, self._descriptor = context, descriptor

    @property
    def descriptor(self) -> Descriptor:
        return self._descriptor

    def close(self) -> None:
        """Make the descriptor stale. On return no transfer touches the buffer, and its callbacks have run."""
        context, descriptor = self._context, self._descriptor
        if not context._domain.closed and context._registry.withdraw(descriptor):
            is_watched = descriptor._flags & (Flag.ON_FILLED | Flag.ON_READ)
            try:
                if is_watched:
                    context._rpc.drain()
            finally:
                del context._registry.entries[descriptor]
            if is_watched:
                context._worker.drain()

    def __exit__(self, *details: object) -> None:
        self.close()


@locked_methods
class Context(AbstractContextManager["Context"]):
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
        self._unfinished: dict[int, list[Transfer]] = defaultdict(list)  # by peer
        self._failed: dict[int, dict[Transfer, None]] = defaultdict(dict)  # those whose errors nobody has seen
        self._fences = 0
        if allow_allocate:
            self._rpc.listen()

    def expose(self, buffer: Any, *, on_filled: Callback | None = None, on_read: Callback | None = None) -> Exposure:
        """Let peers reach a contiguous buffer, which is kept alive meanwhile. A read-only one allows only gets.

        `on_filled(rank, offset, nbytes)` is called after each put into it, and `on_read` after each get from it.
        """
        self._require_open()
        memory, readonly = _bytes_of(buffer, writable=False)
        for name, callback in (("on_filled", on_filled), ("on_read", on_read)):
            if callback is not None:
                self._require_callable(name, callback)
                self._rpc.listen()
        return Exposure(self, self._registry.add(Entry(memory, on_filled, on_read), Flag.READONLY if readonly else 0))

    def put(self, descriptor: Descriptor, source: Any, offset: int = 0) -> None:
        """Write all of `source` at byte `offset` of the exposed buffer. On return, it is there."""
        Transfer(self, True, descriptor, source, offset).wait()

    def get(self, descriptor: Descriptor, result: Any, offset: int = 0) -> None:
        """Fill `result` from byte `offset` of the exposed buffer on."""
        Transfer(self, False, descriptor, result, offset).wait()

    def put_async(self, descriptor: Descriptor, source: Any, offset: int = 0, *, on_done: _OnDone = None) -> Transfer:
        """Begin a `put`. Leave `source` alone until the transfer is complete, or `on_done(transfer)` is called."""
        return Transfer(self, True, descriptor, source, offset, on_done)._leave()

    def get_async(self, descriptor: Descriptor, result: Any, offset: int = 0, *, on_done: _OnDone = None) -> Transfer:
        """Begin a `get`. `result` is filled once the transfer is complete, or `on_done(transfer)` is called."""
        return Transfer(self, False, descriptor, result, offset, on_done)._leave()

    def fence(self) -> None:
        """Make later transfers to each peer take effect after the earlier ones to that peer. This does not wait."""
        self._require_open()
        self._fences += 1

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
        _complete_all(self._unfinished[descriptor.rank])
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

    def _wait(self) -> None:
        for queue in list(self._unfinished.values()):
            _complete_all(queue)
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
        for unseen in list(self._failed.values()):
            if failed := list(unseen):
                unseen.clear()
                failed[0].wait()
