"""What all windows on one communicator share: a private duplicate of it, and what is known about its processes."""

from __future__ import annotations

import functools
import os
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from mpi4py import MPI

from osc_rdma._memory import segments
from osc_rdma._system import settings, wait
from osc_rdma._system.errors import Error, as_error, lost
from osc_rdma._transports.collectives import DEVICE_TAG
from osc_rdma._transports.messages.link import Link

_T = TypeVar("_T")
_SEARCHED_A_CHECK = 64


class Card(NamedTuple):
    """How a process introduces itself."""

    host: str
    pid: int
    heap_descriptor: int
    nonce: int
    nonce_address: int
    cpus: int  # a mask


class Process:
    """A peer, as all teams know it. It is made when first needed."""

    def __init__(self, card: Card) -> None:
        self.card = card
        self.heap = segments.PeerHeap(card.pid, card.heap_descriptor, card.nonce)
        self.rings: Link | None = None
        self.lock = threading.RLock()

    def has_ended(self) -> bool:
        """For a process of this host."""
        try:
            return Path(f"/proc/{self.card.pid}/stat").read_bytes().rpartition(b")")[2].split()[0] in b"ZX"
        except (FileNotFoundError, ProcessLookupError):
            return True
        except OSError:  # no descriptor to look with
            return False


_processes: dict[int, Process] = {}


@functools.cache
def _host() -> str:
    """Processes share a host if they have one kernel, one name for it, and one meaning of process ids."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    return f"{socket.gethostname()}/{boot}/{os.stat('/proc/self/ns/pid').st_ino}"


def _own_card() -> Card:
    settings.timeout()  # a bad value must fail on all ranks now, and not on one in the middle of a wait
    cpus = sum(1 << cpu for cpu in os.sched_getaffinity(0))
    return Card(_host(), os.getpid(), *segments.identity(), segments.nonce_address(), cpus)


@functools.cache
def _keyval() -> int:
    return MPI.Comm.Create_keyval(delete_fn=lambda comm, keyval, team: team.release())


def private_copy(comm: MPI.Intracomm) -> MPI.Intracomm:
    """Collective. `Dup` would run the callbacks that copy the program's attributes."""
    return MPI.Intracomm(comm.Split(0, comm.rank))


def agree(comm: MPI.Intracomm, step: Callable[[], _T]) -> list[_T]:
    """Collective: run `step` on every rank, and return all results. If it fails on one rank, raise on all."""
    result = failure = None
    try:
        result = step()
    except Exception as error:
        failure = error
    results, failures = zip(*comm.allgather((result, failure and as_error(failure))), strict=True)
    if failure is not None:
        raise as_error(failure) if isinstance(failure, (OSError, MemoryError)) else failure
    for rank, told in enumerate(failures):
        if told is not None:
            raise Error(told.Get_error_class(), f"rank {rank} failed: {told}")
    return list(results)


class Team(wait.Watch):
    @classmethod
    def of(cls, comm: MPI.Intracomm) -> Team:
        """Collective."""
        team = comm.Get_attr(_keyval())
        if not isinstance(team, Team):
            team = cls(comm)
            comm.Set_attr(_keyval(), team)
        return team

    def __init__(self, comm: MPI.Intracomm) -> None:
        wait.until(comm.Ibarrier().Test, wait.Watch())  # the calls below can't be interrupted
        self.cards = agree(comm, _own_card)
        self.rank, self.size = comm.rank, comm.size
        self.hosts = [card.host for card in self.cards]
        self.neighbours = [rank for rank, host in enumerate(self.hosts) if host == self.hosts[self.rank]]
        self.spans_hosts = len(self.neighbours) < self.size
        cpus = functools.reduce(int.__or__, (self.cards[rank].cpus for rank in self.neighbours))
        self.crowded = len(self.neighbours) > cpus.bit_count()
        self.comm = private_copy(comm)
        self.comm.Set_errhandler(MPI.ERRORS_RETURN)
        self.cache: dict[Any, Any] = {}  # what transports and their selection have worked out together
        self.check_remote: Callable[[int], None] | None = None
        self.threaded = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        self._references, self._windows, self._searched = 1, 0, 0

    def retain(self) -> int:
        """Count a new window, and return its number."""
        self._references += 1
        self._windows += 1
        return self._windows

    def release(self) -> None:
        self._references -= 1
        if not self._references and not MPI.Is_finalized():
            self.comm.Free()

    def is_near(self, rank: int) -> bool:
        return self.hosts[rank] == self.hosts[self.rank]

    def process(self, rank: int) -> Process:
        card = self.cards[rank]
        return _processes.get(card.nonce) or _processes.setdefault(card.nonce, Process(card))

    def probe_neighbours(self, probe: Callable[[int], object]) -> str | None:
        """Collective: try `probe` from each rank on the next one of its host, and return the first failure."""

        def step() -> str | None:
            following = self.neighbours[(self.neighbours.index(self.rank) + 1) % len(self.neighbours)]
            try:
                probe(following)
            except OSError as error:
                if as_error(error).Get_error_class() == MPI.ERR_NO_MEM:
                    raise
                return f"rank {self.rank} cannot reach rank {following}: {error}"
            return None

        return next(filter(None, agree(self.comm, step)), None)

    def progress(self) -> None:
        if not getattr(threading.current_thread(), "avoids_mpi", False):
            self.comm.Iprobe(self.rank, DEVICE_TAG)

    def unreachable(self, rank: int, error: Exception) -> Error:
        if self.is_near(rank) and self.process(rank).has_ended():
            return lost(rank, "its process has ended")
        return Error(as_error(error).Get_error_class(), f"cannot reach rank {rank}: {error}")

    def check(self, rank: int, seconds: float) -> None:
        if rank >= 0:
            suspects = [rank]
        else:
            # Looking at a remote rank may need a connection, so that is left for waits that are suspiciously long.
            pool = range(self.size) if seconds > settings.timeout() else self.neighbours
            self._searched += _SEARCHED_A_CHECK
            suspects = [pool[(self._searched + step) % len(pool)] for step in range(min(len(pool), _SEARCHED_A_CHECK))]
        for suspect in suspects:
            if self.is_near(suspect) and self.process(suspect).has_ended():
                raise lost(suspect, "its process has ended")
            if self.check_remote and suspect != self.rank:
                self.check_remote(suspect)
