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
from collections.abc import Generator, Iterator, Sequence

from osc_rdma._system import settings
from osc_rdma._system.errors import is_shortage
from osc_rdma._transports.messages.authentication import proofs

_BLOCK = 16
_HEAD_START = 0.05  # seconds that an address has before the next is tried too
_REDIALS = 2  # at least: a target drops callers that are slow to answer, and the oldest when there are many
_TCP_RTO_MAX_MS = 44  # since Linux 6.15
_HUNG_UP = (ConnectionResetError, ConnectionAbortedError, BrokenPipeError)
# A connection in the making. It yields None until the peer has proved itself, and then the connection. No step blocks,
# and any time may pass between two. Closing it ends all that it has not yielded.
Dialer = Generator[socket.socket | None, None, None]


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
    # BBR paces by the rate that it has seen, which bursts between pauses keep low. Other algorithms are left alone.
    with contextlib.suppress(OSError):
        if connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).startswith(b"bbr"):
            for name in (b"reno", b"cubic"):  # the first is always allowed
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, name)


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


def _receive_block(connection: socket.socket, deadline: float) -> Generator[None, None, bytes]:
    block, ready = b"", select.poll()
    ready.register(connection, select.POLLIN | select.POLLOUT)
    while len(block) < _BLOCK:
        events = sum(mask for _, mask in ready.poll(0))
        if events & ~select.POLLOUT:
            if not (data := connection.recv(_BLOCK - len(block))):
                raise ConnectionAbortedError("it closed the connection")
            block += data
        # Once the peer's kernel has answered, the peer itself may take any time: it may be stopped.
        elif time.monotonic() > deadline and (not events or is_silent(connection)):
            raise TimeoutError("no answer")
        else:
            yield
    return block


def _attempt(address: str, port: int, secret: bytes, origin: int) -> Dialer:
    deadline = time.monotonic() + settings.timeout()
    with contextlib.ExitStack() as undo:
        connection = undo.enter_context(socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET))
        configure(connection)
        if (error := connection.connect_ex((address, port))) not in (0, errno.EINPROGRESS):
            raise OSError(error, os.strerror(error))
        challenge = yield from _receive_block(connection, deadline)
        if not any(challenge):
            raise OSError(errno.EMFILE, "it has too many open files")
        nonce = struct.pack("Q", origin) + os.urandom(_BLOCK // 2)
        ours, expected = proofs(secret, challenge, nonce)
        connection.send(nonce + ours, socket.MSG_NOSIGNAL)
        if not hmac.compare_digest((yield from _receive_block(connection, deadline)), expected):
            raise PermissionError("it does not know the secret")
        undo.pop_all()
    yield connection


def dial(addresses: Sequence[str], port: int, secret: bytes, origin: int, deadline: float) -> Dialer:
    """`origin` is what the caller calls itself. When no address or no time is left: a shortage, or ConnectionError."""
    waiting, failures = list(addresses), dict.fromkeys(addresses, "no answer")
    attempts: dict[Dialer, str] = {}  # and the address of each
    due, hang_ups, first_hang_up, shortage = 0.0, 0, 0.0, None
    try:
        while True:
            if waiting and time.monotonic() >= due:
                due, address = time.monotonic() + _HEAD_START, waiting.pop(0)
                attempts[_attempt(address, port, secret, origin)] = address
            for attempt, address in list(attempts.items()):
                try:
                    if connection := next(attempt):
                        yield connection
                except OSError as error:
                    del attempts[attempt]
                    failures[address] = error.strerror or str(error)
                    shortage = error if is_shortage(error) else shortage
                    if not isinstance(error, _HUNG_UP):
                        due = 0.0
                        continue
                    hang_ups, first_hang_up = hang_ups + 1, first_hang_up or time.monotonic()
                    if hang_ups <= _REDIALS or time.monotonic() < first_hang_up + settings.timeout():
                        waiting.append(address)
            if not (attempts or waiting) or time.monotonic() > deadline:
                reasons = "; ".join(f"{address}: {reason}" for address, reason in failures.items())
                raise shortage or ConnectionError(f"no connection to port {port} ({reasons or 'it has no address'})")
            yield None
    finally:
        for attempt in attempts:
            attempt.close()
