"""The owners as a worker process reaches them: by way of its parent's relay. This module needs no MPI.

The relay ends every link before the data is freed. So what was read from mapped memory is right if the link is still
open afterwards.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

from osc_rdma._data.access import Access
from osc_rdma._data.workers.protocol import ANSWER, FETCH, MAP, REQUEST, Key, new_socket, receive, send
from osc_rdma._data.workers.worker_access import WorkerAccess
from osc_rdma._memory.files import Mapping

_HUGE_PAGE = 2 << 20


class Link:
    """One connection, and the memory that has been mapped through it."""

    def __init__(self, key: Key) -> None:
        self.rank = key.rank
        self.addresses: dict[int, int] = {}  # by owner; 0 where the relay must fetch
        self._mappings: list[Mapping] = []
        self._lock = threading.Lock()
        self._socket = new_socket()
        weakref.finalize(self, self._socket.close)
        with self._talking():
            self._socket.connect(key.address)
            send(self._socket, key.secret)

    def is_open(self) -> bool:
        hang_ups = select.poll()
        hang_ups.register(self._socket, select.POLLRDHUP)
        return not hang_ups.poll(0)

    def require_open(self) -> None:
        if not self.is_open():
            raise self._gone()

    def map(self, owner: int) -> int:
        with contextlib.ExitStack() as descriptors:
            with self._talking():
                send(self._socket, REQUEST.pack(MAP, owner, 0))
                head, files, _, _ = socket.recv_fds(self._socket, ANSWER.size, 1)
                for fd in files:
                    descriptors.callback(os.close, fd)
                offset, size = self._numbers(head + receive(self._socket, bytearray(ANSWER.size - len(head))))
            self.addresses[owner] = 0
            with contextlib.suppress(OSError):  # no address space is left, so the relay fetches
                for fd in files:
                    skipped = offset % _HUGE_PAGE
                    mapping = Mapping(fd, skipped + size, _HUGE_PAGE, offset - skipped)
                    mapping.forbid_writes()
                    self._mappings.append(mapping)
                    self.addresses[owner] = mapping.address + skipped
        return self.addresses[owner]

    def fetch(self, orders: bytearray, result: bytearray) -> None:
        with self._talking():
            send(self._socket, REQUEST.pack(FETCH, len(orders), len(result)), orders)
            self._numbers(receive(self._socket, bytearray(ANSWER.size)))
            receive(self._socket, result)

    def _numbers(self, head: bytes | bytearray) -> tuple[int, int]:
        complaint, first, second = ANSWER.unpack(head)
        if complaint:
            raise RuntimeError(f"rank {self.rank} cannot serve: {receive(self._socket, bytearray(complaint)).decode()}")
        return first, second

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        """An exchange that breaks off leaves the link out of step, so that ends it."""
        with self._lock:
            try:
                yield
            except BaseException as error:
                with contextlib.suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)
                if isinstance(error, ConnectionError):
                    raise self._gone() from None
                raise

    def _gone(self) -> RuntimeError:
        return RuntimeError(f"the data has been freed; or rank {self.rank}, which serves it, has ended or is elsewhere")


class Client:
    """It connects at its first read. A child of the worker makes a connection of its own."""

    def __init__(self, key: Key) -> None:
        self._key, self._pid = key, 0
        self._link: Link | None = None

    def begin(self, overlaps: bool = False) -> Access:
        link = self._link
        if not (link and self._pid == os.getpid() and link.is_open()):
            self._link = None  # which unmaps freed memory, also if the next line raises
            self._link = link = Link(self._key)
            self._pid = os.getpid()
        return WorkerAccess(link)

    def free(self) -> NoReturn:
        raise RuntimeError("a worker process can only read: the ranks free the data")

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self._key,)
