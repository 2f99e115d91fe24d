"""The connections from this process to one other, one a lane."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import weakref
from collections.abc import Callable

from osc_rdma._transports.messages.link import Link
from osc_rdma._transports.tcp import dialer


class Lanes:
    """One for each process, which all windows share. If a lane breaks, the process is lost for good."""

    def __init__(self) -> None:
        self.dialers: dict[int, dialer.Dialer] = {}
        self.links: dict[int, Link] = {}
        self.failure: str | None = None
        _all.add(self)

    def dial(self, lane: int, call: Callable[[], dialer.Dialer]) -> Link | None:
        """Move the lane's connection along, and return its link once there is one."""
        if lane not in self.links:
            # Out of the table while it runs, so that the call after any exception starts afresh.
            calling = self.dialers.pop(lane, None) or call()
            if proven := next(calling):
                calling.close()
                self.links[lane] = Link.over_socket(proven.detach())
            else:
                self.dialers[lane] = calling
        return self.links.get(lane)

    def find_break(self) -> str | None:
        for each in self.links.values():
            with dialer.borrowed(each.descriptor) as connection:
                if dialer.is_silent(connection):
                    each.fail(errno.ETIMEDOUT)
            if reason := each.failure():
                return reason
        return None

    def stop_dialing(self) -> None:
        while self.dialers:
            self.dialers.popitem()[1].close()

    def give_up(self, reason: str) -> None:
        """The peer learns of it too, if it can: it may be waiting for what will now never be sent."""
        self.failure = reason
        self.stop_dialing()
        for each in self.links.values():
            each.fail(errno.ECONNABORTED)
            with dialer.borrowed(each.descriptor) as connection, contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


_all: weakref.WeakSet[Lanes] = weakref.WeakSet()


def _close_in_child() -> None:
    """Peers learn of this process's death from its sockets, so a child must not keep them open."""
    while _all:
        lanes = _all.pop()
        lanes.stop_dialing()
        for each in lanes.links.values():
            os.close(each.descriptor)


os.register_at_fork(after_in_child=_close_in_child)
