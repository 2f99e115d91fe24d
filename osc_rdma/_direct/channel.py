"""The unfinished transfers to one peer.

Puts have no order, so what follows a fence is held back here until all that precedes it is complete.
"""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from mpi4py import MPI

from osc_rdma._direct import hooks
from osc_rdma._direct.descriptor import Descriptor, Flag
from osc_rdma._memory.view import View
from osc_rdma._system.errors import Error
from osc_rdma._system.guard import Guard
from osc_rdma._window.win import Win

_MOST_UNFINISHED = 1024


class Order(NamedTuple):
    is_put: bool
    descriptor: Descriptor
    offset: int
    buffer: View

    def is_watched(self) -> bool:
        """Whether the owner of the memory has a callback for it."""
        return bool(self.descriptor._flags & (Flag.ON_FILLED if self.is_put else Flag.ON_READ))


class Transfer:
    """A put or a get that has been asked for."""

    __module__ = "osc_rdma.direct"

    def __init__(self, channel: Channel, order: Order, on_done: Callable[[Transfer], object] | None) -> None:
        self._channel, self._on_done = channel, on_done
        self._order: Order | None = order  # until it is complete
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
        self, win: Win, rank: int, announce: Callable[[Order], None], call: Callable[[Callable[[], object]], None]
    ) -> None:
        self._win, self._rank, self._announce, self._call = win, rank, announce, call
        self._begun: list[Transfer] = []
        self._held: deque[tuple[Transfer, bool]] = deque()  # each with whether a fence precedes it
        self._fenced = False
        self._lock = Guard(win._core.state.team)  # of the three above
        self._completing = Guard(win._core.state.team, reentrant=True)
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

    def hasten(self) -> None:
        """Complete what has begun if that takes no waiting, and otherwise send it on its way."""
        if not hooks.is_idle(self._win._core, self._rank):
            hooks.hasten(self._win._core, self._rank)
        else:
            self._completing.call_if_free(self._complete_begun)

    def fence(self) -> None:
        self._fenced = True

    def complete(self, last: Transfer | None = None) -> None:
        """Complete the transfers up to `last`; by default, all so far."""
        last = last or self._newest
        while last and last._order:
            with self._completing:
                self._complete_begun()

    def _begin(self, transfer: Transfer) -> None:
        assert transfer._order
        is_put, descriptor, offset, buffer = transfer._order
        try:
            (self._win.Put if is_put else self._win.Get)(buffer, self._rank, descriptor._base + offset)
        except MPI.Exception as error:
            raise _explained(error, descriptor) from None

    def _complete_begun(self) -> None:
        count = len(self._begun)
        try:
            self._win.Flush(self._rank)
        except MPI.Exception as error:
            with self._lock:
                count = len(self._begun)
                self._blame(error)
        for transfer in self._begun[:count]:
            self._finish(transfer)
        with self._lock:
            del self._begun[:count]
            while self._held and not (self._held[0][1] and self._begun):
                transfer = self._held.popleft()[0]
                self._begun.append(transfer)
                try:
                    self._begin(transfer)
                except MPI.Exception as error:
                    transfer._error = error

    def _blame(self, error: MPI.Exception) -> None:
        """A flush doesn't say which transfers were refused. A descriptor that is valid now has been so all along."""
        if error.Get_error_class() != MPI.ERR_RMA_RANGE:
            for transfer in self._begun:
                transfer._error = error
            return
        with contextlib.suppress(MPI.Exception):  # other threads may have begun more during the first flush
            self._win.Flush(self._rank)
        probe = functools.cache(self._probe)
        for transfer in self._begun:
            if transfer._order and transfer._order.buffer.size:
                transfer._error = probe(transfer._order.descriptor)

    def _probe(self, descriptor: Descriptor) -> MPI.Exception | None:
        try:
            self._win.Get(bytearray(1), self._rank, descriptor._base)
            self._win.Flush(self._rank)
        except MPI.Exception as error:
            return _explained(error, descriptor)
        return None

    def _finish(self, transfer: Transfer) -> None:
        if not transfer._order:  # an interrupted call got this far
            return
        if transfer._error is None:
            try:
                self._announce(transfer._order)
            except MPI.Exception as error:
                transfer._error = error
        on_done, transfer._on_done = transfer._on_done, None
        if transfer._error is not None:
            self.failed[transfer] = None
        if on_done:  # queued first, so that whoever sees the transfer complete can wait for its callback
            self._call(lambda: on_done(transfer))
        transfer._order = None


def _explained(error: MPI.Exception, descriptor: Descriptor) -> MPI.Exception:
    return stale(descriptor) if error.Get_error_class() == MPI.ERR_RMA_RANGE else error


def stale(descriptor: Descriptor) -> Error:
    cause = f"rank {descriptor.rank} no longer exposes its {descriptor.nbytes} bytes"
    return Error(MPI.ERR_RMA_RANGE, f"the descriptor is stale: {cause}")
