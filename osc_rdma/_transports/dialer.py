"""The origin's side of opening a `tcp` connection: race the peer's addresses, and prove the secret both ways."""

from __future__ import annotations

import errno
import hmac
import os
import select
import socket
import struct
import time
from collections.abc import Sequence

from osc_rdma._system import settings
from osc_rdma._system.errors import is_shortage
from osc_rdma._transports.messages.proof import proofs

_BLOCK = 16
_HEAD_START = 0.05  # seconds that an address has before the next is tried too
_REDIALS = 2  # a target drops a caller that is slow to answer, as one that was stopped for a while is


def configure(connection: socket.socket) -> None:
    """Keep-alives find a broken link. A stopped process's kernel still answers them, so it isn't taken for dead."""
    interval = max(int(settings.timeout()) // 4, 1)
    connection.setblocking(False)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3)


def is_silent(descriptor: int) -> bool:
    """Whether data has waited out the timeout with no answer from the peer's kernel. Keep-alives don't cover that.

    TCP_USER_TIMEOUT would, but it also ends a connection whose peer is merely not reading.
    """
    connection = socket.socket(fileno=descriptor)
    try:
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 60)
    finally:
        connection.detach()
    retransmissions, probes, since_acknowledged = struct.unpack("2xBB52xI", info)
    return bool(max(retransmissions, probes) >= 2 and since_acknowledged > 1000 * settings.timeout())


class _Attempt:
    def __init__(self, address: str, port: int, secret: bytes) -> None:
        self.address, self.connected = address, False
        self.socket = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        self._secret, self._received, self._expected = secret, b"", b""
        configure(self.socket)
        self._error = self.socket.connect_ex((address, port))

    def advance(self) -> bool:
        """Say whether the peer has proved itself. Raise OSError if it won't."""
        if self._error not in (0, errno.EINPROGRESS):
            raise OSError(self._error, os.strerror(self._error))
        ready = select.poll()
        ready.register(self.socket, select.POLLIN | select.POLLOUT)
        events = sum(mask for _, mask in ready.poll(0))
        self.connected |= events == select.POLLOUT
        if not events & ~select.POLLOUT:
            return False
        data = self.socket.recv(_BLOCK - len(self._received))
        if not data:
            raise ConnectionAbortedError("it closed the connection")
        self._received, self.connected = self._received + data, True
        if len(self._received) < _BLOCK:
            return False
        if self._expected:
            if not hmac.compare_digest(self._received, self._expected):
                raise PermissionError("it does not know the secret")
            return True
        nonce = os.urandom(_BLOCK)
        ours, self._expected = proofs(self._secret, self._received, nonce)
        self.socket.send(nonce + ours)
        self._received = b""
        return False


class Dialer:
    """One connection in the making. Nothing here blocks."""

    def __init__(self, addresses: Sequence[str], port: int, secret: bytes, seconds: float, patient: bool) -> None:
        """Give up after `seconds`; if `patient`, not on a peer whose kernel has answered, which may be stopped."""
        self._waiting, self._port, self._secret, self._patient = list(addresses), port, secret, patient
        self._attempts: list[_Attempt] = []
        self._failures: dict[str, str] = {}
        self._next, self._deadline, self._redials = 0.0, time.monotonic() + seconds, _REDIALS

    def poll(self) -> socket.socket | None:
        """The connection, once it is proven. Raises ConnectionError when no address is left."""
        if self._waiting and (not self._attempts or time.monotonic() >= self._next):
            self._next = time.monotonic() + _HEAD_START
            self._begin(self._waiting.pop(0))
        late = time.monotonic() > self._deadline
        for attempt in list(self._attempts):
            try:
                if attempt.advance():
                    self._attempts.remove(attempt)
                    self.close()
                    return attempt.socket
                if late and not (self._patient and attempt.connected):
                    raise TimeoutError("no answer")
            except OSError as error:
                self._fail(attempt, error)
        if not self._attempts and not self._waiting:
            reasons = "; ".join(f"{address}: {reason}" for address, reason in self._failures.items())
            raise ConnectionError(f"no connection to port {self._port} ({reasons or 'it has no address'})")
        return None

    def close(self) -> None:
        while self._attempts:
            self._attempts.pop().socket.close()

    def _begin(self, address: str) -> None:
        try:
            self._attempts.append(_Attempt(address, self._port, self._secret))
        except OSError as error:
            if is_shortage(error):
                self._waiting.insert(0, address)
                raise
            self._failures[address] = str(error)

    def _fail(self, attempt: _Attempt, error: OSError) -> None:
        self._attempts.remove(attempt)
        attempt.socket.close()
        self._failures[attempt.address] = error.strerror or str(error)
        if self._redials and attempt.connected and isinstance(error, ConnectionError):
            self._redials -= 1
            self._waiting.append(attempt.address)
            self._deadline = max(self._deadline, time.monotonic() + 1)
