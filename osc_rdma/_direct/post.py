"""Letters to the Python side of a peer, which its agent can't reach.

A letter is an MPI message, preceded by a ring of the doorbell, so that the thread that reads letters can sleep.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from osc_rdma._direct import hooks
from osc_rdma._system.errors import Error, as_error
from osc_rdma._system.guard import Guard
from osc_rdma._system.shutdown import before_mpi_ends
from osc_rdma._system.wait import until
from osc_rdma._team import letters
from osc_rdma._window.win import Win

_LETTER = 0  # a tag; the others are for answers
_TAGS = 32767

_listening: set[Post] = set()


class Post:
    """`read(sender, *content)` is called for each letter that arrives. What it returns or raises is the answer."""

    def __init__(self, win: Win, comm: MPI.Intracomm, read: Callable[..., Any]) -> None:
        self._win, self._window, self._team, self._comm, self._read = win, win._core, win._core.state.team, comm, read
        self._thread = threading.Thread(target=self._run, name="osc_rdma letters", daemon=True)
        self._lock, self._tags, self._stopping = Guard(self._team), itertools.count(), False
        self._failure: MPI.Exception | None = None
        self._unsent: dict[int, MPI.Request] = {}
        self.sent = self.handled = 0

    def listen(self) -> None:
        with self._lock:
            if self not in _listening:
                before_mpi_ends(_stop_all)
                self._thread.start()
                _listening.add(self)

    def tell(self, rank: int, content: tuple[Any, ...], answer_tag: int = _LETTER) -> None:
        with self._lock:
            self.sent += 1
        try:
            hooks.ring(self._window, rank)
        finally:  # after an interrupt too, since the peer now expects a letter
            request = letters.send(self._comm, (answer_tag, content), rank, _LETTER)
            self._unsent[id(request)] = request  # it holds the letter, which MPI may read after an interrupt
        until(request.Test, self._team, rank)
        del self._unsent[id(request)]

    def ask(self, rank: int, content: tuple[Any, ...]) -> Any:
        tag = 1 + next(self._tags) % _TAGS
        self.tell(rank, content, tag)
        answer = until(lambda: letters.receive(self._comm, tag, rank), self._team, rank).content
        if isinstance(answer, Error):
            raise answer
        return answer

    def drain(self) -> None:
        """Wait until all letters that have been announced here are read."""
        if self in _listening:
            until(lambda: self._failure is not None or self.handled >= self._win.Get_notify_value(), self._team)
            if self._failure is not None:
                raise self._failure

    def stop(self) -> None:
        if self in _listening:
            _listening.remove(self)
            self._stopping = True
            hooks.ring(self._window, self._team.rank)
            self._thread.join()

    def _run(self) -> None:
        try:
            while True:
                hooks.listen(self._window, self.handled)
                letter = until(lambda: self._stopping or letters.receive(self._comm, _LETTER), self._team)
                if not isinstance(letter, letters.Letter):
                    return
                self._answer(letter.sender, *letter.content)
                self.handled += 1
        except MPI.Exception as error:  # a rank is lost
            self._failure = error

    def _answer(self, sender: int, tag: int, content: tuple[Any, ...]) -> None:
        try:
            answer = self._read(sender, *content)
        except Exception as error:
            answer = Error(as_error(error).Get_error_class(), f"rank {self._team.rank} failed: {as_error(error)}")
        if tag != _LETTER:
            until(letters.send(self._comm, answer, sender, tag).Test, self._team, sender)


def _stop_all() -> None:
    """For contexts that are never closed."""
    if not MPI.Is_finalized():
        for post in list(_listening):
            if post._thread.is_alive():  # not so in a forked child
                post.stop()
