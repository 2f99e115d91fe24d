"""Questions and answers about device memory between the ranks of a team, as MPI messages.

The agent can't call the driver, so a Python thread answers. It runs only while a window of the team uses device memory.
All messages from one rank are handled in order, by that thread or by one that waits for an answer.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from osc_rdma._system import wait
from osc_rdma._system.errors import Error, as_error
from osc_rdma._system.shutdown import before_mpi_ends
from osc_rdma._team import letters
from osc_rdma._team.collectives import DEVICE_TAG
from osc_rdma._team.team import Team

Handler = Callable[..., Any]  # of the asking rank, and the question's words
_SHORTEST_REST, _LONGEST_REST = 5e-5, 4e-3
_lock = threading.RLock()
_running: set[Channel] = set()


class Channel:
    @classmethod
    def join(cls, team: Team, window: int, handler: Handler) -> Channel:
        if not team.threaded:
            raise Error(MPI.ERR_UNSUPPORTED_OPERATION, "windows on device memory need MPI.THREAD_MULTIPLE")
        with _lock:
            channel: Channel = team.cache.get(cls) or team.cache.setdefault(cls, cls(team))
            channel._handlers[window] = handler
        return channel

    def __init__(self, team: Team) -> None:
        before_mpi_ends(_stop_all)
        self._team, self._numbers = team, itertools.count()
        self._handlers: dict[int, Handler] = {}
        self._awaited: dict[int, Callable[[Any], None]] = {}
        self._sends: list[MPI.Request] = []
        self._serving, self._stopping = threading.RLock(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="osc_rdma cuda", daemon=True)
        self._thread.start()
        _running.add(self)

    def leave(self, window: int) -> None:
        with _lock:
            del self._handlers[window]
            if not self._handlers:
                del self._team.cache[Channel]
                self.stop()

    def stop(self) -> None:
        _running.discard(self)
        self._stopping.set()
        self._thread.join()
        MPI.Request.Waitall(self._sends)

    def ask(self, rank: int, window: int, *question: object, then: Callable[[Any], Any] = lambda answer: answer) -> Any:
        """Wait for the answer. `then` gets it before any later message from that rank is handled."""
        number, results = next(self._numbers), []

        def receive(answer: Any) -> None:
            results.append(answer if isinstance(answer, Error) else _outcome(then, answer))

        def has_answer() -> bool:
            self._serve()
            return bool(results)

        with self._serving:
            self._awaited[number] = receive
            self._send(rank, (number, window, question))
        wait.until(has_answer, self._team, rank)
        if isinstance(results[0], Error):
            raise results[0]
        return results[0]

    def _send(self, rank: int, message: tuple[int, int | None, object]) -> None:
        self._sends.append(letters.send(self._team.comm, message, rank, DEVICE_TAG))

    def _run(self) -> None:
        rest = _SHORTEST_REST
        while not self._stopping.wait(rest):
            rest = _SHORTEST_REST if self._serve() else min(rest * 1.2, _LONGEST_REST)

    def _serve(self) -> bool:
        worked = False
        with self._serving:
            while letter := letters.receive(self._team.comm, tag=DEVICE_TAG):
                (number, window, words), worked = letter.content, True
                if window is None:
                    self._awaited.pop(number, lambda answer: None)(words)
                else:
                    handler = self._handlers.get(window, _nothing_exposed)
                    self._send(letter.sender, (number, None, _outcome(handler, letter.sender, *words)))
            self._sends = [request for request in self._sends if not request.Test()]
            return worked or bool(self._sends)


def _outcome(function: Handler, *arguments: object) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        return as_error(error)


def _nothing_exposed(rank: int, *question: object) -> None:
    raise Error(MPI.ERR_RMA_RANGE, "the target exposes no device memory in this window")


def _stop_all() -> None:
    while _running:
        _running.pop().stop()
