"""The order that mpi4py's messages and collectives give. Their methods are wrapped, and send nothing more.

A sender releases into a slot of the receiver's, which that acquires once it has the message. The members of a
collective share a slot at the first of them. All use the oldest board that has them all, and count their calls from
when it became so. Without such a board, a sender tells everybody, and a receiver listens to everybody.

Receives match a sender's messages in the order of their posting. So both sides count, for each tag and for all tags,
and a receive acquires just what its own message released. If its turn isn't known, it takes the sender's latest one.

The package's own collective calls go through these methods too, so they count as the barriers that they are.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import re
import socket
import sys
import threading
import types
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from mpi4py import MPI

from osc_rdma._diagnosis import output
from osc_rdma._diagnosis.races import checker, order, unseen
from osc_rdma._diagnosis.races.order import Board
from osc_rdma._system import immutable
from osc_rdma._system.native import NativeWin
from osc_rdma._system.package_lock import locked
from osc_rdma._team.collectives import DEADLOCK_TAG

_Step = Callable[[], None] | None
_Arguments = dict[str, Any]
_Key = tuple[int, ...]

_COLLECTIVE = (
    r"i?(neighbor_)?(barrier|bcast|(all)?gather|scatter|alltoall|(all)?reduce|(ex)?scan|agree)"
    r"|i?dup|clone|split|sub$|merge|create(_cart|_graph|_dist_graph.*|_group|_intercomm)?$|spawn|accept|connect"
)
_ANY, _LATEST, _NTH, _TOGETHER = range(4)  # the first numbers of keys

_completing: dict[int, _Step] = {}  # by the handle of a request: what to acquire once it may be complete
_starting: dict[int, _Step] = {}  # what a persistent one releases
_threads: set[int] = set()  # that have sent or received


class _Channel:
    """What is known of one communicator."""

    is_in_order = True  # all of its receives have been counted; for all channels, none has been cancelled

    def __init__(self, comm: MPI.Comm) -> None:
        self.ranks = None if comm.Is_inter() else output.job_ranks(comm)  # in the job
        self.own = comm.rank
        self.name = hash(tuple(self.ranks or ()))
        self._takes_any_tag = self._knows_tags = True  # of all receives so far
        self._posted: weakref.WeakSet[Callable[[], None]] = weakref.WeakSet()  # the steps of unfinished receives
        self.is_the_programs = False  # and not only the package's
        self._boards: list[Board] = []
        self._chosen: dict[int | None, Board | None] = {}
        self._counts: dict[int, Counter[_Key]] = {}

    def board(self, peer: int | None = None) -> Board | None:
        """For one peer, or for all."""
        if self._boards != order.boards:
            if self._posted:  # their senders may count them on another board
                self.is_in_order = False
            self._boards, self._chosen = order.boards[:], {}
            self._counts = {id(board): self._counts.get(id(board), Counter()) for board in self._boards}
        if peer not in self._chosen:
            ranks = self.ranks and (self.ranks if peer is None else self.ranks[peer : peer + 1])
            having = (board for board in self._boards if ranks and all(rank in board.ranks for rank in ranks))
            self._chosen[peer] = next(having, None)
        return self._chosen[peer]

    def next_key(self, board: Board, *key: int) -> _Key:
        counts = self._counts[id(board)]
        counts[key] += 1
        return self.name, *key, counts[key]

    def assume(self, step: Callable[[], None]) -> None:
        if self.is_the_programs:
            order.note_assumption()
        step()

    def send(self, dest: int, tag: int) -> None:
        if not (self.ranks and (board := self.board(dest))):
            return self.assume(order.tell)
        _threads.add(threading.get_ident())
        source, dest = self.ranks[self.own], self.ranks[dest]
        turns = [self.next_key(board, _NTH, source, dest, each) for each in (tag, MPI.ANY_TAG)]
        board.release_keys(board.ranks[dest], (_ANY, 0), (_LATEST, source, 0), *turns * (len(_threads) == 1))

    def turn(self, source: int, tag: int, asked_tag: int) -> _Key | None:
        """Count a receive, and return the key of its message. `tag` is ANY_TAG while that has yet to come."""
        if not (self.ranks and 0 <= source < len(self.ranks) and (board := self.board(source))):
            return None
        _threads.add(threading.get_ident())
        self._takes_any_tag &= asked_tag == MPI.ANY_TAG
        self._knows_tags &= tag != MPI.ANY_TAG
        pair = self.ranks[source], self.ranks[self.own]
        of_all = self.next_key(board, _NTH, *pair, MPI.ANY_TAG) if self._takes_any_tag else None
        return self.next_key(board, _NTH, *pair, tag) if self._knows_tags else of_all

    @locked
    def post(self, source: int, tag: int) -> Callable[[], None]:
        """For a nonblocking receive: return the step of its completion."""
        self.board()  # or else an earlier change of the boards would seem to have come after this receive
        self._posted.add(step := functools.partial(self.receive, source, self.turn(source, tag, tag)))
        return step

    def receive(self, source: int, turn: _Key | None = None) -> None:
        """Without its turn, or if the counts don't agree, the message is taken to be the last that has been sent."""
        if source == MPI.ANY_SOURCE:
            for each in order.boards[:]:
                each.acquire_key(each.domain.rank, (_ANY, 0))
            if not self.board():
                self.assume(order.listen)
        elif source != MPI.PROC_NULL and self.ranks and (board := self.board(source)):
            _threads.add(threading.get_ident())
            source = self.ranks[source]
            if not (turn and self.is_in_order and len(_threads) == 1 and board.acquire_if_new(turn, source)):
                board.acquire_key(board.domain.rank, (_LATEST, source, 0))
        elif source != MPI.PROC_NULL:
            self.assume(order.listen)

    def hear_from(self, dest: int) -> None:
        """A synchronous send tells that its receive has begun."""
        if self.ranks and (board := self.board(dest)):
            board.acquire_all_of(board.ranks[self.ranks[dest]])
        else:
            self.assume(order.listen)

    def gather(self, key: _Key | None, releases: bool, is_barrier: bool = False) -> _Step:
        """Arrive at a collective, and return how to leave it. At a barrier of the job, each board's ranks all meet."""
        order.note_collective()
        if self.ranks and (board := self.board()):
            homes = [(board, board.ranks[self.ranks[0]])]
        elif is_barrier and self.ranks and len(self.ranks) == MPI.COMM_WORLD.size:
            oldest = {tuple(each.ranks): each for each in reversed(self._boards)}
            if oldest.pop((), None):  # it has ranks of another job
                self.assume(order.tell)
            homes = [(board, 0) for board in oldest.values()]
        else:
            self.assume(order.tell)
            return order.listen
        slots = [(board, home, key or self.next_key(board, _TOGETHER)) for board, home in homes]
        for board, home, slot in slots if releases else ():
            board.release_keys(home, slot)

        def leave() -> None:
            for board, home, slot in slots:
                board.acquire_key(home, slot)

        return leave


@functools.cache
def _keyval() -> int:
    return MPI.Comm.Create_keyval()


def _channel_of(comm: MPI.Comm) -> _Channel:
    if (channel := comm.Get_attr(_keyval())) is None:
        comm.Set_attr(_keyval(), channel := _Channel(comm))
    return channel  # type: ignore[return-value]


@locked
def _event(step: Callable[[], Any] | None, judges: bool) -> Any:
    """What fails here is a mistake in the call's arguments, or a lost rank. The call itself will raise that."""
    if step is not None and order.boards:
        with contextlib.suppress(MPI.Exception, TypeError, IndexError):
            order.begin_event(judges)
            try:
                return step()
            finally:
                order.end_event()
    return None


def _is_the_programs_call() -> bool:
    """Of the wrapper that asks. Its caller may also be compiled code of ours, and have no frame."""
    frame = sys._getframe(1).f_back
    return frame is None or not frame.f_code.co_filename.startswith(unseen.PACKAGE)


@locked
def _check_sent(message: Any) -> None:
    if isinstance(message, list | tuple) and len(message) == 2 and isinstance(message[1], MPI.Datatype):
        message = message[0] if message[1] and message[1].is_predefined else None
    if type(message) is float or (type(message) is int and message.bit_length() < 64):
        message = np.array(message)
    if isinstance(message, np.ndarray | np.number | bytearray | memoryview) and order.boards:
        with contextlib.suppress(BufferError, TypeError, ValueError):
            checker.check_sent(order.boards[0], MPI.buffer.frombuffer(message, readonly=True))


def _binder(native: Any) -> Callable[[tuple[Any, ...], _Arguments], _Arguments]:
    """What gives a call's arguments by name, far sooner than `Signature.bind`."""
    parameters = inspect.signature(native).parameters
    defaults = {name: None if each.default is each.empty else each.default for name, each in parameters.items()}
    return lambda args, kwargs: {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def _when_complete(request: MPI.Request, start: _Step, step: _Step) -> None:
    _starting[request.handle], _completing[request.handle] = start, step


def _point_to_point(name: str, native: Any) -> Any:
    bind, names = _binder(native), list(inspect.signature(native).parameters)
    is_persistent, is_synchronous = name.endswith("_init"), "ssend" in name.lower()
    is_probe, is_matched = "probe" in name.lower(), "mprobe" in name.lower()
    is_blocking = not (is_persistent or name[0] in "Ii")
    is_posted = "source" in names and not (is_blocking or is_persistent or is_probe)
    owner = "comm" if "comm" in names else "self"  # a `Message` has probes too
    status_at = names.index("status") if "status" in names and not is_probe else 0

    def method(*args: Any, **kwargs: Any) -> Any:
        given = bind(args, kwargs)
        comm, dest, source = given[owner], given.get("dest", MPI.PROC_NULL), given.get("source", MPI.PROC_NULL)
        tag: Any = given.get("sendtag", given.get("tag"))
        asked_tag: Any = given.get("recvtag", tag)
        if is_probe and not (found := native(*args, **kwargs)):
            return found
        if not (isinstance(comm, MPI.Comm) and comm) or tag == DEADLOCK_TAG:
            return found if is_probe else native(*args, **kwargs)
        channel, judges = _channel_of(comm), _is_the_programs_call()
        channel.is_the_programs |= judges
        if "source" in given and (is_persistent or is_matched or (source == MPI.ANY_SOURCE and is_posted)):
            channel.is_in_order = False
        send = None if dest == MPI.PROC_NULL else lambda: channel.send(dest, tag)
        if is_probe:
            _event(lambda: channel.receive(source), judges)
            return found
        if send and not is_persistent:
            _check_sent(given[names[1]])
            _event(send, judges)
        status: Any = given.get("status")
        if status_at and status is None:
            args, kwargs = args[:status_at], {**kwargs, "status": (status := MPI.Status())}
        result = native(*args, **kwargs)
        step: _Step = (lambda: channel.hear_from(dest)) if is_synchronous else None
        if status_at:
            step = lambda: channel.receive(status.source, channel.turn(status.source, status.tag, asked_tag))  # noqa: E731
        elif is_posted:
            step = channel.post(int(source), int(asked_tag))
        elif "source" in given:
            step = functools.partial(channel.receive, source)
        if is_blocking:
            _event(step, judges and not send)
        else:
            _when_complete(result, send if is_persistent else None, step)
        return result

    return method


def _collective(name: str, native: Any) -> Any:
    bind, names, kind = _binder(native), list(inspect.signature(native).parameters), name.lower()
    is_persistent, is_partial = name.endswith("_init"), name in ("Create_group", "Create_intercomm")
    is_blocking = not (is_persistent or kind.startswith("i"))
    spreads = "root" in names and ("bcast" in kind or "scatter" in kind)
    collects = "root" in names and ("gather" in kind or "reduce" in kind)
    is_barrier = re.match("i?(barrier|all)", kind) is not None and not re.match("i?all.*[vw]$", kind)
    sent = next((each for each in names if each in ("sendbuf", "sendobj", "buf", "obj")), "")

    def method(*args: Any, **kwargs: Any) -> Any:
        given = bind(args, kwargs)
        if not (isinstance(given["self"], MPI.Comm) and given["self"]):
            return native(*args, **kwargs)
        channel, judges = _channel_of(given["self"]), _is_the_programs_call() or name == "Ibarrier"
        channel.is_the_programs |= judges and name != "Ibarrier"
        is_root = given.get("root") == channel.own
        # Persistent ones may be started in any order, so they are not counted.
        key = (channel.name, _TOGETHER, 0) if is_persistent else None
        arrive = order.tell if is_partial else lambda: channel.gather(key, is_root or not spreads, is_barrier)
        if is_persistent:
            request = native(*args, **kwargs)
            _when_complete(request, arrive, lambda: (channel.gather(key, False) or bool)())  # type: ignore[arg-type]
            return request
        if sent and (is_root or not spreads):
            _check_sent(given[sent])
        leave = _event(arrive, judges)
        result = native(*args, **kwargs)
        leave = leave if is_root or not collects else None
        if is_blocking:
            _event(leave, False)
        else:
            _when_complete(result[1] if isinstance(result, tuple) else result, None, leave)
        return result

    return method


def _requests_in(args: tuple[Any, ...], kwargs: _Arguments) -> list[MPI.Request]:
    given: Any = [args[0]] if isinstance(args[0], MPI.Request) else args[1] if len(args) > 1 else kwargs.get("requests")
    return [each for each in given if isinstance(each, MPI.Request)] if hasattr(given, "__len__") else []


def _completion(name: str, native: Any) -> Any:
    def method(*args: Any, **kwargs: Any) -> Any:
        requests = [(each, each.handle) for each in _requests_in(args, kwargs) if each]
        if any(hasattr(each, "_pending") for each, _ in requests):
            checker.note_test()
        result = native(*args, **kwargs)
        for request, handle in requests:
            is_open = isinstance(request, MPI.Prequest) or "status" in name.lower()  # though it may be complete
            if step := _completing.get(handle) if is_open else None if request else _completing.pop(handle, None):
                _event(step, _is_the_programs_call())
        return result

    return method


def _start(name: str, native: Any) -> Any:
    def method(*args: Any, **kwargs: Any) -> Any:
        for request in _requests_in(args, kwargs):
            _event(_starting.get(request.handle), True)
        return native(*args, **kwargs)

    return method


def _cancelling(name: str, native: Any) -> Any:
    def method(*args: Any, **kwargs: Any) -> Any:
        if _is_the_programs_call():
            _Channel.is_in_order = False
        return native(*args, **kwargs)

    return method


def _telling(name: str, native: Any) -> Any:
    def method(*args: Any, **kwargs: Any) -> Any:
        order.note_assumption()
        _event(order.tell, False)
        return native(*args, **kwargs)

    return method


def _native_creation(name: str, native: Any) -> Any:
    def method(*args: Any, **kwargs: Any) -> Any:
        if _is_the_programs_call() or sys._getframe(1).f_code.co_name == "_create_native":
            locked(order.give_up)("the program uses a native window")
        return native(*args, **kwargs)

    return method


def _wrapper_for(cls: type, name: str) -> Callable[[str, Any], Any] | None:
    for kind, pattern, wrapper in (
        (MPI.Comm, ".*(send|recv|probe)", _point_to_point),
        (MPI.Comm, "create_from_group", _telling),
        (MPI.Comm, _COLLECTIVE, _collective),
        (MPI.Message, "i?probe", _point_to_point),
        (MPI.Request, "wait|test|get_status|parrived", _completion),
        (MPI.Request, "cancel", _cancelling),
        (MPI.Prequest, "start|pready", _start),
        (MPI.File, "open|close|sync|delete|set_size|preallocate|.*write|.*_(all|ordered|shared)", _telling),
        (NativeWin, "create$|create_dynamic|allocate", _native_creation),
    ):
        if issubclass(cls, kind) and re.match(pattern, name, re.IGNORECASE):
            return wrapper
    return None


def _wrap(cls: type, members: Mapping[str, Any]) -> set[Any]:
    """Return the functions that have been replaced."""
    wrapped, natives = {}, set()
    for name, member in members.items():
        native = member.__func__ if isinstance(member, classmethod) else member
        if hasattr(native, "__code__") and name[0] != "_" and (wrapper := _wrapper_for(cls, name)):
            method = functools.wraps(native)(wrapper(name, native))
            wrapped[name] = method if native is member else classmethod(method)
            natives.add(native)
    immutable.set_attributes(cls, wrapped)
    return natives


@functools.cache
def watch() -> None:
    """The sooner the better: what the program has made before can't be followed."""
    comms = MPI.Comm, MPI.Intracomm, MPI.Topocomm, MPI.Cartcomm, MPI.Intercomm
    others = MPI.Message, MPI.Request, MPI.Prequest, MPI.File, NativeWin
    natives = set().union(*(_wrap(cls, vars(cls)) for cls in (*comms, *others)))
    unseen.watch()
    for thing in gc.get_objects():
        if type(thing) is types.MethodType and type(thing.__func__) is type(next(iter(natives))):
            if thing.__func__ in natives and not isinstance(thing.__self__, type):
                order.give_up("the program took a method of mpi4py before osc_rdma was loaded")
        elif (issubclass(type(thing), MPI.Request | socket.socket) and thing) or (
            issubclass(type(thing), NativeWin) and NativeWin.__bool__(thing)  # ours have no handle, even half made
        ):
            order.give_up("the program made a request, a window or a socket before osc_rdma was loaded")
