"""Whether all processes of a communicator have `install`ed osc_rdma, without a message to any that may be native.

A *roll* is a group that all of its installed members know: their `COMM_WORLD`, or both sides of one spawn. Each member
has an entry in the name service of `mpiexec`, which it fills as soon as MPI has started. Who misses an entry for long
marks it as late, and a member that finds that mark fills in `_ABSENT`. Each side publishes before it looks, as in
Dekker's algorithm, so all come to one answer however late a member is. Being late costs speed only.

A communicator that lies within no roll is native.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import os
import threading
import time
from collections.abc import Iterator, Sequence

from mpi4py import MPI

from osc_rdma._system import defaults

PATIENCE = 5.0  # seconds, from this process's start of MPI or its spawn
_VENDOR, _VERSION = MPI.get_vendor()
REUSES_IDENTITIES = not (_VENDOR == "Open MPI" or (_VENDOR == "MPICH" and _VERSION >= (5,)))  # as Intel MPI does
_ABSENT = "absent"
_PARENTS = -1  # in place of a rank: the one entry that a spawn's root fills for all parents


class Answer(enum.IntEnum):
    NO = 0
    PRESUMABLY = 1  # they were started together, by something that has no name service
    YES = 2


class _Roll:
    def __init__(self, name: str, group: MPI.Group, parents: int = 0) -> None:
        """`group` begins with that many parents. With no `name`, there are no entries."""
        self.name, self.group, self.parents = name, group, parents
        self.gone: set[int] = set()
        self._found: dict[str, str] = {}
        self._began = time.monotonic()

    def answer(self, group: MPI.Group) -> Answer:
        ranks = group.Translate_ranks(None, self.group)
        if MPI.UNDEFINED in ranks or not self.gone.isdisjoint(ranks):
            return Answer.NO
        if not self.name:
            return Answer.PRESUMABLY
        present = self._are_present(sorted({max(rank - self.parents, _PARENTS) for rank in ranks}))
        return Answer.YES if present else Answer.NO

    def fill(self, rank: int, value: str) -> bool:
        """Return whether the name service works."""
        self._publish(f"{rank}-coming")
        self._publish(str(rank), _ABSENT if self._look_up(f"{rank}-late") else value)
        return self._look_up(str(rank)) is not None

    def _entry(self, rank: int) -> str:
        pause = 0.001
        while (value := self._look_up(str(rank))) is None:
            if time.monotonic() >= self._began + PATIENCE:
                self._publish(f"{rank}-late")
                if not self._look_up(f"{rank}-coming"):  # so `fill` will see that it is late
                    return _ABSENT
            time.sleep(pause := min(2 * pause, 0.2))
        return value

    def _publish(self, key: str, value: str = "yes") -> None:
        with _ignoring_errors():
            MPI.Publish_name(f"osc_rdma-{self.name}-{key}", value)

    def _look_up(self, key: str) -> str | None:
        if key not in self._found:
            with _ignoring_errors():
                self._found[key] = MPI.Lookup_name(f"osc_rdma-{self.name}-{key}")
        return self._found.get(key)

    def _are_present(self, ranks: Sequence[int]) -> bool:
        """Equal entries at both ends stand for all between, which have the same command. Most jobs need only two."""
        ends = {self._entry(ranks[0]), self._entry(ranks[-1])}
        if _ABSENT in ends or len(ends) == 1 or len(ranks) == 2:
            return _ABSENT not in ends
        middle = len(ranks) // 2
        return self._are_present(ranks[:middle]) and self._are_present(ranks[middle:])


_rolls: list[_Roll] = []
_is_installed = _is_enrolled = False
_lock = threading.RLock()


@contextlib.contextmanager
def _ignoring_errors() -> Iterator[None]:
    """A missing name is an error, which goes to the handler of one of these two, as the MPI has it."""
    with _lock, contextlib.ExitStack() as restore, contextlib.suppress(MPI.Exception):
        for comm in (MPI.COMM_SELF, MPI.COMM_WORLD):
            handler = comm.Get_errhandler()
            restore.callback(handler.Free)
            restore.callback(comm.Set_errhandler, handler)
            comm.Set_errhandler(MPI.ERRORS_RETURN)
        yield


def _has_world() -> bool:
    return MPI.Is_initialized() and not MPI.Is_finalized()


def enrol() -> None:
    """Say that this process has installed osc_rdma. If MPI has not started, call this again once it has."""
    global _is_installed, _is_enrolled
    with _lock:
        _is_installed = True
        if _is_enrolled or not _has_world():
            return
        _is_enrolled = True
        world, parents = MPI.COMM_WORLD, MPI.Comm.Get_parent()
        if defaults.spawn and parents:
            roll = _Roll(defaults.spawn, _joined(parents.Get_remote_group(), world.Get_group()), parents.remote_size)
            _rolls.append(roll)
            roll.fill(world.rank, f"child-{world.rank}")  # it stands for no other, whose host may lack the package
        elif world.size > 1:
            is_spawned = bool(parents) or os.environ.get("PMI_SPAWNED") == "1"
            roll = _Roll(_name_of_world(is_spawned), world.Get_group())
            if roll.name and not roll.fill(world.rank, f"command-{world.Get_attr(MPI.APPNUM)}"):
                roll.name = ""
            if roll.name or not is_spawned:
                _rolls.append(roll)


def _name_of_world(is_spawned: bool) -> str:
    """Empty unless an `mpiexec` with a name service has started it. Hydra tells no world its name."""
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        return os.environ.get("PMIX_NAMESPACE", "")
    return f"first-{MPI.COMM_WORLD.size}" if "MPI_LOCALNRANKS" in os.environ and not is_spawned else ""


def _joined(first: MPI.Group, second: MPI.Group) -> MPI.Group:
    """This frees both."""
    both = MPI.Group.Union(first, second)
    first.Free()
    second.Free()
    return both


def add_children(children: MPI.Intercomm, parents: MPI.Intracomm, root: int, name: str) -> None:
    """After a spawn. `name` is the one that this rank would have given them as the root, or empty."""
    if not _has_world():
        return
    are_all_here = are_installed(parents) is Answer.YES
    if are_all_here:
        text = bytearray(name.encode().ljust(MPI.MAX_OBJECT_NAME))
        MPI.Intracomm.Bcast(parents, text, root)
        name = text.decode().rstrip()
    if name and (are_all_here or parents.rank == root):
        roll = _Roll(name, _joined(children.Get_group(), children.Get_remote_group()), parents.size)
        _rolls.append(roll)
        if parents.rank == root:
            roll.fill(_PARENTS, "parents" if are_all_here else _ABSENT)


def note_newcomers(others: MPI.Intercomm) -> None:
    """They may have the identities of processes that have disconnected, so those leave every roll."""
    if not (REUSES_IDENTITIES and _rolls and _has_world()):
        return
    remote, world = others.Get_remote_group(), MPI.COMM_WORLD.Get_group()
    newcomers = MPI.Group.Difference(remote, world)
    for roll in _rolls:
        roll.gone.update(newcomers.Translate_ranks(None, roll.group))
    for group in (remote, world, newcomers):
        group.free()


@functools.cache
def _keyval() -> int:
    return MPI.Comm.Create_keyval()


def are_installed(comm: MPI.Intracomm) -> Answer:
    """The same on all processes of `comm` that have installed osc_rdma."""
    if not _is_installed:
        return Answer.NO
    answer: Answer | None = comm.Get_attr(_keyval())  # type: ignore[assignment]
    if answer is None:
        answer = Answer.YES if comm.size == 1 else _call_rolls(comm)
        comm.Set_attr(_keyval(), answer)
    return answer


def _call_rolls(comm: MPI.Intracomm) -> Answer:
    enrol()  # in case C code has started MPI
    with contextlib.ExitStack() as cleanup:
        group, rolls = comm.Get_group(), _rolls
        cleanup.callback(group.Free)
        if not _has_world():  # only sessions, where a missing name would end the job
            session = MPI.Session.Init()
            cleanup.callback(session.Finalize)
            rolls = [_Roll("", session.Create_group("mpi://WORLD"))]
            cleanup.callback(rolls[0].group.Free)
        return max((roll.answer(group) for roll in rolls), default=Answer.NO)
