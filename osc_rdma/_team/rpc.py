"""Calls to the Python side of a peer, which its agent can't reach. They travel as MPI messages.

A thread answers them. All messages from one rank are handled in order, by that thread or by one that waits for an
answer. They are pickled here, since the program may have replaced `MPI.pickle`.
"""

from __future__ import annotations

import itertools
import pickle
import threading
from collections.abc import Callable
from typing import Any, Protocol

from mpi4py import MPI

from osc_rdma._system import shutdown
from osc_rdma._system.errors import Error, as_error
from osc_rdma._system.guard import Guard
from osc_rdma._system.package_lock import locked
from osc_rdma._system.signals import Deferral
from osc_rdma._system.wait import until
from osc_rdma._team.collectives import RPC_TAG
from osc_rdma._team.team import Team

_UNANSWERED = -1  # in place of a call's number


class Doorbell(Protocol):
    """Rung before each call, so that the thread can sleep."""

    def ring(self, rank: int) -> None: ...
    def rings(self) -> int: ...
    def wait(self, heard: int) -> None: ...


class Rpc:
    """`handle(sender, *arguments)` serves each call. What it returns or raises is the answer."""

    def __init__(self, team: Team, comm: MPI.Intracomm, handle: Callable[..., Any], doorbell: Doorbell) -> None:
        self._team, self._comm, self._handle, self._doorbell = team, comm, handle, doorbell
        self._thread = threading.Thread(target=self._run, name="osc_rdma calls", daemon=True)
        self._guard = Guard(team, reentrant=True)
        self._stopping = threading.Event()
        self._numbers = itertools.count()
        self._answers: dict[int, Any] = {}
        self._sends: list[MPI.Request] = []
        self._failure: MPI.Exception | None = None
        self.sent = self.handled = 0

    def listen(self) -> None:
        with self._guard:
            if self._thread.ident is None:
                shutdown.register(self.stop, at_exit=True)
                self._thread.start()

    def tell(self, rank: int, *arguments: object) -> None:
        """A call with no answer. It has left when this returns."""
        request = self._call(rank, _UNANSWERED, arguments)
        self._serve_until(lambda: not request, rank)

    def ask(self, rank: int, *arguments: object) -> Any:
        """Wait for the answer."""
        number = next(self._numbers)
        self._call(rank, number, arguments)
        self._serve_until(lambda: number in self._answers, rank)
        if isinstance(answer := self._answers.pop(number), Error):
            raise answer
        return answer

    def drain(self) -> None:
        """Wait until all calls that have rung the doorbell are handled."""
        if self._thread.ident is not None:
            until(lambda: self._failure is not None or self.handled >= self._doorbell.rings(), self._team)
            if self._failure is not None:
                raise self._failure

    def stop(self) -> None:
        shutdown.unregister(self.stop)
        if self._thread.is_alive():  # not so in a forked child
            self._stopping.set()
            self._doorbell.ring(self._team.rank)
            self._thread.join()
            MPI.Request.Waitall(self._sends)

    def _call(self, rank: int, number: int, arguments: tuple[object, ...]) -> MPI.Request:
        with self._guard:
            self.sent += 1
        try:
            self._doorbell.ring(rank)
        finally:  # after an interrupt too, since the peer now expects a call
            request = self._send(rank, False, number, arguments)
        return request

    def _send(self, rank: int, is_answer: bool, number: int, content: object) -> MPI.Request:
        with self._guard:
            self._sends.append(self._comm.Isend(pickle.dumps((is_answer, number, content)), rank, RPC_TAG))
            return self._sends[-1]

    def _serve_until(self, condition: Callable[[], bool], rank: int = -1) -> None:
        def is_done() -> bool:
            self._serve()
            return condition()

        until(is_done, self._team, rank)

    @locked
    def _run(self) -> None:
        def is_idle() -> bool:
            return self._stopping.is_set() or (self.handled >= self._doorbell.rings() and not self._sends)

        try:
            while not self._stopping.is_set():
                self._doorbell.wait(self.handled)
                self._serve_until(is_idle)
        except MPI.Exception as error:  # a rank is lost
            self._failure = error

    def _serve(self) -> None:
        with self._guard:
            while self._comm.Iprobe(tag=RPC_TAG):
                with Deferral():  # Ctrl-C must not lose a message that another rank waits on
                    self._receive()
            self._sends = [request for request in self._sends if not request.Test()]

    def _receive(self) -> None:
        status = MPI.Status()
        matched = self._comm.Mprobe(tag=RPC_TAG, status=status)
        data = bytearray(status.Get_count(MPI.UNSIGNED_CHAR))
        matched.Recv(data)
        is_answer, number, content = pickle.loads(data)
        if is_answer:
            self._answers[number] = content
            return
        try:
            answer = self._handle(status.source, *content)
        except Exception as error:
            answer = as_error(error)
        if isinstance(answer, Error):
            answer = Error(answer.Get_error_class(), f"rank {self._team.rank} failed: {answer}")
        if number != _UNANSWERED:
            self._send(status.source, True, number, answer)
        self.handled += 1
