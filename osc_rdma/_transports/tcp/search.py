"""Look for a dead rank among all of a team, with a few connections at a time that are closed once they answer."""

from __future__ import annotations

import time
from collections.abc import Callable

from osc_rdma._system import settings
from osc_rdma._system.errors import lost
from osc_rdma._transports.tcp.dialer import Dialer

MOST_PROBES = 8
_RANKS_A_STEP = 64
_STALE = 1.0  # seconds without a step: the wait that began the probes is over


class Search:
    """`dialer(rank)` calls a rank; or returns None, having checked it in some other way."""

    def __init__(self, own_rank: int, size: int, dialer: Callable[[int], Dialer | None]) -> None:
        self._rank, self._size, self._dialer = own_rank, size, dialer  # each begins elsewhere, which spreads the calls
        self._probes: dict[int, tuple[Dialer, float]] = {}
        self._stepped = 0.0

    def step(self) -> None:
        """Raise if a rank turns out to be lost."""
        now = time.monotonic()
        if now - self._stepped > _STALE:
            self.close()
        self._stepped = now
        for _ in range(min(_RANKS_A_STEP, self._size)):
            if len(self._probes) == MOST_PROBES:
                break
            self._rank = (self._rank + 1) % self._size
            if self._rank not in self._probes and (dialer := self._dialer(self._rank)):
                self._probes[self._rank] = dialer, now + 2 * settings.timeout()
        for rank, (dialer, deadline) in list(self._probes.items()):
            try:
                if connection := next(dialer, None):
                    connection.close()
                elif now <= deadline:  # a stopped rank is not lost, but it never answers, and must make room for others
                    continue
            except ConnectionError as error:
                self.close()
                raise lost(rank, str(error)) from None
            except OSError:  # a shortage at either end says nothing
                pass
            self._probes.pop(rank)[0].close()

    def close(self) -> None:
        while self._probes:
            self._probes.popitem()[1][0].close()
