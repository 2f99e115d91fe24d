"""A rank's service to its worker processes: it lends them its host's memory, and fetches the rest for them.

So a worker needs no transport, no port and no connection to other ranks, and its death concerns nobody but one thread
here. Python threads slow the rank's own waits, so the relay starts only when the process forks or the key is pickled.
"""

from __future__ import annotations

import contextlib
import functools
import hmac
import os
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from osc_rdma._core import dropped
from osc_rdma._core.domain import Domain
from osc_rdma._data.access import Access
from osc_rdma._data.ranks import RankOwners
from osc_rdma._data.workers import start_methods
from osc_rdma._data.workers.client import Client
from osc_rdma._data.workers.protocol import ANSWER, FETCH, MAP, REQUEST, SECRET_BYTES, Key, new_socket, receive, send
from osc_rdma._data.workers.worker_access import LARGEST_REQUEST, fill_orders
from osc_rdma._system import shutdown
from osc_rdma._system.errors import Error, as_error
from osc_rdma._system.package_lock import locked

_CREDENTIALS = struct.Struct("iII")  # a process, its user and its group
_RETRY = 0.1  # seconds, while this process has no descriptor for a caller

_relays: weakref.WeakSet[Relay] = weakref.WeakSet()


class Holder:
    """It stands for the owners: in the rank, in a forked child and, pickled, in any other process of the host.

    Only the program's objects refer to it. So when it goes, this rank has dropped the `noun`, an array or a store.
    `settle` finishes what this rank may have left under way.
    """

    def __init__(self, domain: Domain, noun: str, settle: Callable[[], object] = lambda: None) -> None:
        relay = self._relay = Relay(domain)
        self.begin, self.admit_workers, self._noun, self._settle = relay.begin, relay.admit_workers, noun, settle
        free = functools.partial(relay.free, f"the {noun} has been freed, since all ranks had dropped it", settle)
        self._watcher = dropped.watch(self, dropped.Note(domain, relay.has_workers, free))

    def free(self, check: Callable[[], object] | None = None) -> None:
        """Collective: end the domain, unless it has ended or `check`, by default `settle`, raises on a rank."""
        self._relay.free(f"the {self._noun} has been freed", check or self._settle)
        self._watcher.detach()

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self._relay.key(),)


class Relay:
    def __init__(self, domain: Domain) -> None:
        self._owners, self._domain = RankOwners(domain), domain
        self._key = Key(b"\0osc_rdma-" + os.urandom(8).hex().encode(), os.urandom(SECRET_BYTES), domain.rank)
        self._client: Client | None = None  # in a forked child
        self._threads: dict[socket.socket, threading.Thread] = {}  # the listener's, and one for each worker
        self._lock = threading.RLock()
        self._is_wanted = self._is_paused = False

    def admit_workers(self) -> None:
        """They read this rank's memory in place, so a fork must not copy it."""
        self._domain.memory.view.owner.share_with_children()  # type: ignore[attr-defined]
        start_methods.spare_children_mpi()
        _relays.add(self)

    def has_workers(self) -> bool:
        return len(self._threads) > 1

    def begin(self, overlaps: bool = False) -> Access:
        return (self._client or self._owners).begin(overlaps)

    @locked
    def key(self) -> Key:
        if not self._client:
            self._domain.require_open()
            self._start()
        return self._key

    def free(self, reason: str, check: Callable[[], object]) -> None:
        """If this fails, workers may connect again."""
        if self._client:
            self._client.free()
        if self._domain.is_freed or MPI.Is_finalized():
            return
        self._domain.require_open()
        try:
            self._stop()
            self._domain.agree_to_close(check)
            self._domain.close(reason)
        finally:
            self._is_paused = False
            if self._is_wanted:
                self._start()

    def _start(self) -> None:
        with self._lock:
            self._is_wanted = True
            if self._threads or self._is_paused or self._domain.closed:
                return
            with contextlib.ExitStack() as undo:
                listener = undo.enter_context(new_socket())
                listener.bind(self._key.address)
                listener.listen(socket.SOMAXCONN)
                self._run(self._accept, listener)
                undo.pop_all()
            shutdown.register(self._stop, at_exit=False)

    def _stop(self) -> None:
        """Return once every link has ended, and no transfer for a worker is under way."""
        shutdown.unregister(self._stop)
        with self._lock:
            self._is_paused, threads = True, dict(self._threads)
            for connection in threads:
                connection.shutdown(socket.SHUT_RDWR)
        for thread in threads.values():
            thread.join()

    def _run(self, serve: Callable[[socket.socket], None], connection: socket.socket) -> None:
        """Serve a socket in a thread, which closes it. The caller holds the lock."""

        @locked
        def run() -> None:
            try:
                with contextlib.suppress(OSError):  # the worker has gone, or the relay has stopped
                    serve(connection)
            finally:
                with self._lock, connection:
                    del self._threads[connection]
                    connection.shutdown(socket.SHUT_RDWR)  # a child that is being started may have it too

        thread = threading.Thread(target=run, name="osc_rdma relay", daemon=True)
        thread.start()
        self._threads[connection] = thread

    def _accept(self, listener: socket.socket) -> None:
        while not self._is_paused:
            try:
                connection = listener.accept()[0]
            except OSError:
                time.sleep(0 if self._is_paused else _RETRY)
                continue
            with self._lock, contextlib.ExitStack() as undo:
                undo.enter_context(connection).setblocking(True)
                caller = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                if self._is_paused or _CREDENTIALS.unpack(caller)[1] != os.geteuid():
                    continue
                try:
                    self._run(self._serve, connection)
                    undo.pop_all()
                except RuntimeError as error:  # the job may start no more threads
                    with contextlib.suppress(OSError):
                        _complain(connection, error)

    def _serve(self, connection: socket.socket) -> None:
        if not hmac.compare_digest(receive(connection, bytearray(SECRET_BYTES)), self._key.secret):
            return
        while True:
            kind, first, second = REQUEST.unpack(receive(connection, bytearray(REQUEST.size)))
            if kind == MAP and 0 <= first < self._domain.size:
                self._lend(connection, first)
            elif kind == FETCH and 0 <= first <= LARGEST_REQUEST:
                self._fetch(connection, receive(connection, bytearray(first)), second)
            else:
                return

    def _lend(self, connection: socket.socket, owner: int) -> None:
        domain = self._domain
        record = domain.peers.of(owner)
        is_mappable = owner == domain.rank or domain.plan.maps_rank(owner)
        with contextlib.ExitStack() as descriptors:
            files, offset = [], 0
            with contextlib.suppress(OSError):  # no descriptor is left, so the worker must order the bytes
                if is_mappable and record.size and (heap := domain.team.process(owner).heap):
                    fd, offset = heap.open_at(record.address)
                    descriptors.callback(os.close, fd)
                    files.append(fd)
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", fd)) for fd in files]
            connection.sendmsg([ANSWER.pack(0, offset, record.size)], rights, socket.MSG_NOSIGNAL)

    def _fetch(self, connection: socket.socket, orders: bytearray, size: int) -> None:
        domain = self._domain
        try:
            if (transport := domain.plan.atomic_domain) and not domain.team.threaded:
                raise Error(MPI.ERR_OTHER, f"on the transport {transport.name}, workers need MPI.THREAD_MULTIPLE")
            answer = fill_orders(self._owners.begin(), domain.size, orders, size)
        except Exception as error:
            return _complain(connection, error)
        send(connection, ANSWER.pack(0, 0, 0), answer)

    def _become_client(self) -> None:
        """In a forked child. If it kept the sockets, workers would not notice the rank's death."""
        for connection in self._threads:
            connection.close()
        self._threads, self._client = {}, Client(self._key)
        shutdown.unregister(self._stop)


def _complain(connection: socket.socket, error: Exception) -> None:
    text = str(as_error(error)).encode()
    send(connection, ANSWER.pack(len(text), 0, 0) + text)


@locked
def _before_fork() -> None:
    for relay in list(_relays):
        relay._start()


def _in_child() -> None:
    while _relays:
        _relays.pop()._become_client()


os.register_at_fork(before=_before_fork, after_in_child=_in_child)
