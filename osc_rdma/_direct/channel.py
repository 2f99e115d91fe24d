"""The unfinished transfers to one peer.

Puts have no order, so what follows a fence is held back here until all that precedes it is complete.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from mpi4py import MPI

from osc_rdma._core import submit
from osc_rdma._core.domain import Domain
from osc_rdma._direct.descriptor import Descriptor, Flag
from osc_rdma._memory.view import View
from osc_rdma._system.errors import Error
from osc_rdma._system.guard import Guard
from osc_rdma._system.package_lock import locked_methods, unlocked
from osc_rdma._transports.endpoint import Completion

_MOST_UNFINISHED = 1024


class Order(NamedTuple):
    is_put: bool
    descriptor: Descriptor
    offset: int
    buffer: View

    def is_watched(self) -> bool:
        """Whether the owner of the memory has a callback for it."""
        return bool(self.descriptor._flags & (Flag.ON_FILLED if self.is_put else Flag.ON_READ))


@locked_methods
class Transfer:
    """A put or a get that has been asked for."""

    __module__ = "osc_rdma.direct"

    def __init__(self, channel: Channel, order: Order, on_done: Callable[[Transfer], object] | None) -> None:
        self._channel, self._on_done = channel, on_done
        self._order: Order | None = order  # until it is complete
        self._completion: Completion | None = None  # once it has begun
        self._error: MPI.Exception | None = None

    def wait(self) -> None:
        """Return once the data has arrived, or raise the reason why it never will."""
        if self._order:
            self._channel.complete(self)
        if self._error is not None:
            self._channel.failed.pop(self, None)
            raise self._error


class Channel:
    """Before anyone learns that a transfer is complete, `announce` gets it if it succeeded, and `call` its callback."""

    def __init__(
        self, domain: Domain, rank: int, announce: Callable[[Order], None], call: Callable[[Callable[[], object]], None]
    ) -> None:
        self._domain, self._rank, self._announce, self._call = domain, rank, announce, call
        self._begun: list[Transfer] = []
        self._held: deque[tuple[Transfer, bool]] = deque()  # each with whether a fence precedes it
        self._fenced = False
        self._lock = Guard(domain.team)  # of the three above
        self._completing = Guard(domain.team, reentrant=True)
        self._newest: Transfer | None = None
        self.failed: dict[Transfer, None] = {}  # those whose errors nobody has seen

    def add(self, transfer: Transfer) -> bool:
        """Begin the transfer, or else hold it back and return False."""
        if len(self._begun) + len(self._held) >= _MOST_UNFINISHED:
            self.complete()
        with self._lock:
            holds = bool(self._held or (self._fenced and self._begun))
            if holds:
                self._held.append((transfer, self._fenced))
            else:
                self._begin(transfer)
                self._begun.append(transfer)
            self._fenced, self._newest = False, transfer
        return not holds

    def push(self) -> None:
        """Send the newest transfer on its way, and complete those that have begun if that takes no waiting."""
        self._push_newest()
        self._completing.call_if_free(lambda: self._complete_begun(block=False))

    def fence(self) -> None:
        self._fenced = True

    def complete(self, last: Transfer | None = None) -> None:
        """Complete the transfers up to `last`; by default, all so far."""
        last = last or self._newest
        while last and last._order:
            with self._completing:
                self._complete_begun(block=True)

    def _begin(self, transfer: Transfer) -> None:
        assert transfer._order
        is_put, descriptor, offset, buffer = transfer._order
        try:
            at = descriptor._base + offset
            transfer._completion = submit.put_or_get(self._domain, is_put, self._rank, at, buffer)
        except MPI.Exception as error:
            raise _explained(error, descriptor) from None

    def _complete_begun(self, block: bool) -> None:
        count = 0
        for transfer in self._begun[:]:
            if transfer._completion and not (block or transfer._completion.test()):
                break
            self._finish(transfer)
            count += 1
        with self._lock:
            del self._begun[:count]
            while self._held and not (self._held[0][1] and self._begun):
                transfer = self._held.popleft()[0]
                self._begun.append(transfer)
                try:
                    self._begin(transfer)
                    self._push_newest()
                except MPI.Exception as error:
                    transfer._error = error

    def _push_newest(self) -> None:
        if self._begun and (completion := self._begun[-1]._completion):
            completion.push()

    def _finish(self, transfer: Transfer) -> None:
        if not transfer._order:  # an interrupted call got this far
            return
        if transfer._completion:
            try:
                transfer._completion.wait()
                self._announce(transfer._order)
            except MPI.Exception as error:
                transfer._error = _explained(error, transfer._order.descriptor)
        on_done, transfer._on_done = transfer._on_done, None
        if transfer._error is not None:
            self.failed[transfer] = None
        if on_done:  # queued first, so that whoever sees the transfer complete can wait for its callback
            self._call(lambda: unlocked(on_done)(transfer))
        transfer._order = transfer._completion = None


def _explained(error: MPI.Exception, descriptor: Descriptor) -> MPI.Exception:
    return stale(descriptor) if error.Get_error_class() == MPI.ERR_RMA_RANGE else error


def stale(descriptor: Descriptor) -> Error:
    cause = f"rank {descriptor.rank} no longer exposes its {descriptor.nbytes} bytes"
    return Error(MPI.ERR_RMA_RANGE, f"the descriptor is stale: {cause}")
