"""The origin's side of opening a `tcp` connection: race the peer's addresses, and prove the secret both ways."""

from __future__ import annotations

import contextlib
import errno
import hmac
import os
import select
import socket
import struct
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from osc_rdma._system import settings
from osc_rdma._system.errors import is_shortage
from osc_rdma._transports.messages.authentication import proofs

_BLOCK = 16
_HEAD_START = 0.05  # seconds that an address has before the next is tried too
_REDIALS = 2  # at least: a target drops callers that are slow to answer, and the oldest when there are many
_TCP_RTO_MAX_MS = 44  # since Linux 6.15
_HUNG_UP = (ConnectionResetError, ConnectionAbortedError, BrokenPipeError)


class Credentials(NamedTuple):
    """Whom to call, and who is calling."""

    port: int
    secret: bytes
    origin: int


def configure(connection: socket.socket) -> None:
    """Keep-alives find a broken link. A stopped process's kernel still answers them, so it isn't taken for dead."""
    interval = max(int(settings.timeout()) // 4, 1)
    connection.setblocking(False)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3)
    # Without this, probes of a peer that has long had no room grow two minutes apart, and a break is found that late.
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.IPPROTO_TCP, _TCP_RTO_MAX_MS, 1000 * min(interval, 120))


@contextlib.contextmanager
def borrowed(descriptor: int) -> Iterator[socket.socket]:
    connection = socket.socket(fileno=descriptor)
    try:
        yield connection
    finally:
        connection.detach()


def is_silent(connection: socket.socket) -> bool:
    """Whether data has waited out the timeout with no answer from the peer's kernel. Keep-alives don't cover that.

    TCP_USER_TIMEOUT would, but it also ends a connection whose peer is merely not reading.
    """
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 60)
    retransmissions, probes, since_sent, since_acknowledged = struct.unpack("2xBB40xI8xI", info)
    unanswered = probes >= 2 or (retransmissions >= 2 and since_sent < since_acknowledged)
    return bool(unanswered and since_acknowledged > 1000 * settings.timeout())


class _Attempt:
    def __init__(self, address: str, call: Credentials) -> None:
        self.address, self._call = address, call
        self._received = self._expected = b""
        self._deadline = time.monotonic() + settings.timeout()
        self.socket = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        configure(self.socket)
        self._error = self.socket.connect_ex((address, call.port))

    def advance(self) -> bool:
        """Say whether the peer has proved itself. Raise OSError if it won't."""
        if self._error not in (0, errno.EINPROGRESS):
            raise OSError(self._error, os.strerror(self._error))
        ready = select.poll()
        ready.register(self.socket, select.POLLIN | select.POLLOUT)
        events = sum(mask for _, mask in ready.poll(0))
        if events & ~select.POLLOUT:
            return self._receive()
        # Once the peer's kernel has answered, the peer itself may take any time: it may be stopped.
        if time.monotonic() > self._deadline and (not events or is_silent(self.socket)):
            raise TimeoutError("no answer")
        return False

    def _receive(self) -> bool:
        data = self.socket.recv(_BLOCK - len(self._received))
        if not data:
            raise ConnectionAbortedError("it closed the connection")
        self._received += data
        if len(self._received) < _BLOCK:
            return False
        if self._expected:
            if not hmac.compare_digest(self._received, self._expected):
                raise PermissionError("it does not know the secret")
            return True
        if not any(self._received):
            raise OSError(errno.EMFILE, "it has too many open files")
        nonce = struct.pack("Q", self._call.origin) + os.urandom(_BLOCK // 2)
        ours, self._expected = proofs(self._call.secret, self._received, nonce)
        self.socket.send(nonce + ours, socket.MSG_NOSIGNAL)
        self._received = b""
        return False


class Dialer:
    """One connection in the making. Nothing here blocks, and any time may pass between two polls."""

    def __init__(self, addresses: Sequence[str], call: Credentials) -> None:
        self._waiting, self._call = list(addresses), call
        self._attempts: list[_Attempt] = []
        self._failures = dict.fromkeys(addresses, "no answer")
        self._hang_ups, self._first_hang_up, self._next = 0, 0.0, 0.0
        self._shortage: OSError | None = None

    def poll(self) -> socket.socket | None:
        """The connection, once it is proven. When no address is left, raises a shortage or ConnectionError."""
        if self._waiting and time.monotonic() >= self._next:
            self._next = time.monotonic() + _HEAD_START
            address = self._waiting.pop(0)
            try:
                self._attempts.append(_Attempt(address, self._call))
            except OSError as error:
                self._note(address, error)
        for attempt in list(self._attempts):
            try:
                if attempt.advance():
                    self._attempts.remove(attempt)
                    self.close()
                    return attempt.socket
            except OSError as error:
                self._attempts.remove(attempt)
                attempt.socket.close()
                self._note(attempt.address, error)
        if not self._attempts and not self._waiting:
            raise self._shortage or ConnectionError(self.account())
        return None

    def account(self) -> str:
        reasons = "; ".join(f"{address}: {reason}" for address, reason in self._failures.items())
        return f"no connection to port {self._call.port} ({reasons or 'it has no address'})"

    def close(self) -> None:
        while self._attempts:
            self._attempts.pop().socket.close()

    def _note(self, address: str, error: OSError) -> None:
        self._failures[address] = error.strerror or str(error)
        if is_shortage(error):
            self._shortage = error
        if not isinstance(error, _HUNG_UP):
            self._next = 0.0
            return
        self._hang_ups += 1
        self._first_hang_up = self._first_hang_up or time.monotonic()
        if self._hang_ups <= _REDIALS or time.monotonic() < self._first_hang_up + settings.timeout():
            self._waiting.append(address)
