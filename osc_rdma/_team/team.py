"""What all windows on one communicator share: what is known of its processes, and a private copy of it.

An MPI has few communicators, and programs leak theirs. So the copy goes with the last window, unless the communicator
is one of the few that have lately made window after window.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from osc_rdma._memory import files
from osc_rdma._memory.peer_heap import PeerHeap, PeerSegment
from osc_rdma._system import progress_hook, settings, wait
from osc_rdma._system.errors import Error, as_error, is_shortage, lost
from osc_rdma._system.package_lock import locked
from osc_rdma._team import address, hosts
from osc_rdma._team.agreement import agree, broadcast, first_objection, gather
from osc_rdma._team.collectives import RPC_TAG, lowest_rank
from osc_rdma._team.shm_collectives import ShmCollectives

_SEARCHED_A_CHECK = 64
_MOST_IDLE = 8
_MOST_WITH_SHM = 64

_idle: dict[Team, None] = {}  # those that keep their copy with no window, oldest first
_with_shm: set[Team] = set()
_known: weakref.WeakValueDictionary[int, Process] = weakref.WeakValueDictionary()  # by nonce
_kept: set[Process] = set()  # those of this job, which later teams will want again
_lock = threading.RLock()
_known_lock = threading.RLock()


class Process:
    """What this process has set up for one peer. All teams that hold the peer share it, and it goes with the last."""

    def __init__(self) -> None:
        self.connections: dict[object, Any] = {}  # by transport; each closes with its last reference
        self.heap: PeerHeap | None = None


@functools.cache
def _keyval() -> int:
    return MPI.Comm.Create_keyval(delete_fn=locked(lambda comm, keyval, team: team.disband(comm)))


def private_copy(comm: MPI.Intracomm) -> MPI.Intracomm:
    """Collective. `Dup` would run the callbacks that copy the program's attributes."""
    copy = MPI.Intracomm(comm.Split(0, comm.rank))
    copy.Set_errhandler(MPI.ERRORS_RETURN)
    return copy


def _own_address() -> address.Address:
    settings.timeout()  # a bad value must fail on all ranks now, and not on one in the middle of a wait
    settings.hang_report()
    return address.own()


class Team(wait.Progress):
    @staticmethod
    def existing(comm: MPI.Intracomm) -> Team | None:
        return comm.Get_attr(_keyval())  # type: ignore[return-value]

    @classmethod
    def of(cls, comm: MPI.Intracomm) -> Team:
        """Collective, once all ranks are `together`: the team, with a private communicator until `release`."""
        team = cls.existing(comm) or cls(comm)
        team.retain()
        if lowest_rank(comm, not team.comm) >= 0:
            team.renew_comm(comm)
        return team

    def __init__(self, comm: MPI.Intracomm) -> None:
        """Collective, once all ranks are `together`."""
        self.rank, self.size = comm.rank, comm.size
        self.comm = MPI.Intracomm()  # null while there is no private copy
        own = agree(comm, _own_address)
        self.nonces = gather(comm, [own.nonce])
        self.hosts = hosts.find(comm)
        self.addresses = hosts.meet_neighbours(comm, self.hosts, own)
        self.neighbours = list(self.addresses)
        self.position = self.neighbours.index(self.rank)
        self.spans_hosts = len(self.neighbours) < self.size
        cpus = functools.reduce(int.__or__, (each.cpus for each in self.addresses.values()))
        self.oversubscribed = len(self.neighbours) > cpus.bit_count()
        self.is_one_cgroup = len({each.cgroup for each in self.addresses.values()}) == 1  # on this host
        self.transports: Any = None  # the layer above keeps its own here; they must have `check` and `search`
        self._file_probes: list[str | None] = []
        self.windows = 0  # ever begun
        self.shm_collectives: ShmCollectives | None = None
        self.may_get_shm = not self.spans_hosts
        level = MPI.Query_thread()
        self.threaded = level == MPI.THREAD_MULTIPLE
        self.probes_world = self.threaded and MPI.Is_initialized() and (self.size == 1 or MPI.COMM_WORLD.size > 1)
        self._is_funneled = level < MPI.THREAD_SERIALIZED and MPI.Is_initialized()
        self._processes: dict[int, Process] = {}
        self._replaced: list[MPI.Intracomm] = []
        self._users = self._searched = 0
        self._drivers = 0  # threads in `drive`, which may be using any private copy
        self._is_reused = self._is_disbanded = False
        self.renew_comm(comm)
        comm.Set_attr(_keyval(), self)

    def renew_comm(self, comm: MPI.Intracomm) -> None:
        """Collective, when some rank has no private copy. Here a thread may still be freeing a window on the old."""
        if self.comm:
            self._replaced.append(self.comm)
        self.comm = private_copy(comm)

    def set_up_shm(self) -> None:
        """Collective. Where a rank can't have shared-memory collectives, the team goes on with MPI's.

        Their file stays as long as the communicator. So there are few, and none for processes of other jobs.
        """
        self.may_get_shm = False
        is_one_job = len(self._of_this_job(self.neighbours)) == self.size
        if lowest_rank(self.comm, not is_one_job or len(_with_shm) >= _MOST_WITH_SHM) >= 0:
            return
        with contextlib.suppress(MPI.Exception), contextlib.ExitStack() as descriptors:

            def offer() -> tuple[int, int]:
                file = files.create()
                descriptors.callback(os.close, file[0])
                return file

            def map_file() -> ShmCollectives:
                descriptors.callback(os.close, fd := self.addresses[0].open(*file))
                return ShmCollectives(fd, self.rank, self.size)

            file = broadcast(self.comm, agree(self.comm, lambda: self.rank or offer()), 0)
            self.shm_collectives = agree(self.comm, map_file)
            _with_shm.add(self)

    def retain(self) -> None:
        with _lock:
            self._users += 1
            _idle.pop(self, None)

    def release(self) -> None:
        with _lock:
            self._users -= 1
            if self._users or MPI.Is_finalized():
                return
            while self._replaced and not self._drivers:
                self._replaced.pop().Free()
            if self._is_disbanded or not self._is_reused:
                self._is_reused = True
                return self._rest()
            _idle[self] = None
            if len(_idle) > _MOST_IDLE:
                next(iter(_idle))._rest()

    def disband(self, comm: MPI.Comm) -> None:
        """The program's communicator is gone, or MPI is ending."""
        with _lock:
            self._is_disbanded, self.shm_collectives = True, None
            _with_shm.discard(self)
            if comm in (MPI.COMM_WORLD, MPI.COMM_SELF):
                self._processes.clear()  # it is too late to ask about their groups
            if not self._users and self.comm:
                self._rest()

    def _rest(self) -> None:
        """Let go of the private copy, and of all that was set up for processes of other jobs."""
        _idle.pop(self, None)
        _kept.update(self._processes[rank] for rank in self._of_this_job(list(self._processes)))
        self._processes = {}
        comm, self.comm = self.comm, MPI.Intracomm()
        if comm and self._drivers:
            self._replaced.append(comm)
        elif comm:
            comm.Free()

    def _of_this_job(self, ranks: list[int]) -> list[int]:
        if not (ranks and self.comm and MPI.Is_initialized()):
            return ranks
        own, world = self.comm.Get_group(), MPI.COMM_WORLD.Get_group()
        found = own.Translate_ranks(ranks, world)
        own.Free()
        world.Free()
        return [rank for rank, there in zip(ranks, found, strict=True) if there != MPI.UNDEFINED]

    @functools.cached_property
    def counterparts(self) -> list[int]:
        """A rank of each host. Neighbours have different ones, so that no rank takes connections from all others."""
        return hosts.one_rank_of_each(self.hosts, self.position)

    def is_near(self, rank: int) -> bool:
        return rank in self.addresses

    def has_met(self, rank: int) -> bool:
        return rank in self._processes

    def process(self, rank: int) -> Process:
        if rank not in self._processes:
            with _known_lock:
                process = _known.setdefault(self.nonces[rank], Process())
                if not process.heap and (near := self.addresses.get(rank)):
                    process.heap = PeerHeap(near.open, near.heap_descriptor, near.heap_inode)
            self._processes[rank] = process
        return self._processes[rank]

    def map(self, rank: int, address: int) -> PeerSegment:
        """The segment of a neighbour's shareable memory that holds this address of the neighbour's."""
        heap = self.process(rank).heap
        try:
            if not (heap and (segment := heap.segment_at(address))):
                raise ProcessLookupError(f"it has no shareable memory at {address:#x}")
        except OSError as error:
            raise self.unreachable(rank, error) from None
        return segment

    def probe_neighbours(self, probe: Callable[[int], object]) -> str | None:
        """Collective: try `probe` from each rank on the next one of its host, and return the first failure."""

        def step() -> str | None:
            following = self.neighbours[(self.position + 1) % len(self.neighbours)]
            try:
                probe(following)
            except OSError as error:
                if is_shortage(error):
                    raise
                return f"rank {self.rank} cannot reach rank {following}: {error}"
            return None

        failure = first_objection(self.comm, step)
        return failure[1] if failure else None

    def why_files_are_closed(self) -> str | None:
        """Collective. Why the ranks of a host can't open each other's shared memory; None if they can."""

        def probe(rank: int) -> None:
            neighbour = self.addresses[rank]
            os.close(neighbour.open(neighbour.heap_descriptor, neighbour.heap_inode))

        self._file_probes = self._file_probes or [self.probe_neighbours(probe)]
        return self._file_probes[0]

    def drive(self) -> None:
        self._drivers += 1
        try:
            if (comm := self.comm) and self.may_call_mpi():
                if self.size == 1 and MPI.Is_initialized():  # MPICH gives no progress for a probe among one process
                    comm = MPI.COMM_WORLD
                comm.Iprobe(comm.rank, RPC_TAG)
                progress_hook.renew()
        finally:
            self._drivers -= 1

    def may_call_mpi(self) -> bool:
        """Whether this thread may, now."""
        if MPI.Is_finalized() or (self._is_funneled and not MPI.Is_thread_main()):
            return False
        return self.threaded or not wait.is_background_thread()

    def unreachable(self, rank: int, error: Exception) -> Error:
        if self._has_ended(rank):
            return lost(rank, "its process has ended")
        return Error(as_error(error).Get_error_class(), f"cannot reach rank {rank}: {as_error(error).cause}")

    def _has_ended(self, rank: int) -> bool:
        return self.is_near(rank) and self.addresses[rank].has_ended()

    def check(self, rank: int, seconds: float) -> None:
        suspects = [rank]
        if rank < 0:
            near, self._searched = self.neighbours, self._searched + _SEARCHED_A_CHECK
            suspects = [near[(self._searched + step) % len(near)] for step in range(min(len(near), _SEARCHED_A_CHECK))]
        for suspect in suspects:
            if self._has_ended(suspect):
                raise lost(suspect, "its process has ended")
            if self.transports and suspect != self.rank:
                self.transports.check(suspect)
        # Looking at other hosts needs connections, so that is left for waits that are suspiciously long.
        if rank < 0 and self.transports and seconds > settings.timeout():
            self.transports.search()


class WithoutCopy(wait.Progress):
    """For a wait while the team has no private communicator."""

    def __init__(self, team: Team, comm: MPI.Intracomm) -> None:
        self.oversubscribed, self._team, self._comm = team.oversubscribed, team, comm

    def drive(self) -> None:
        self._comm.Iprobe(self._team.rank, RPC_TAG)

    def check(self, rank: int, seconds: float) -> None:
        self._team.check(rank, seconds)


@atexit.register
@locked
def _hang_up() -> None:
    """A job that was spawned may end long before its parent, which should not go on holding rings for it."""
    for team in _idle:
        team._processes = {}
