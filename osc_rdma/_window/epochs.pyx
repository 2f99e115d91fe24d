"""A window's epochs at this rank: which calls are allowed now, and which protocol each one runs."""

cimport cython

from osc_rdma._protocol cimport active
from osc_rdma._protocol.peers cimport CLOSED, EXCLUSIVE, LOCKING, SHARED, UNLOCKING, flush
from osc_rdma._system.wait cimport ANYONE

from mpi4py import MPI

from osc_rdma._system.errors import Error, wrong_type

cdef int PROC_NULL = MPI.PROC_NULL, LOCK_EXCLUSIVE = MPI.LOCK_EXCLUSIVE, LOCK_SHARED = MPI.LOCK_SHARED
cdef int NOCHECK = MPI.MODE_NOCHECK, NOSUCCEED = MPI.MODE_NOSUCCEED
cdef int ASSERTIONS = NOCHECK | NOSUCCEED | MPI.MODE_NOSTORE | MPI.MODE_NOPUT | MPI.MODE_NOPRECEDE
cdef int CACHED_GROUPS = 64


cdef int wrong_epoch(str cause) except -1:
    raise Error(MPI.ERR_RMA_SYNC, cause)


cdef inline int check_assertion(int assertion) except -1:
    if assertion & ~ASSERTIONS:
        raise Error(MPI.ERR_ASSERT, f"{assertion} is not a combination of the MODE_ assertions of windows")
    return 0


@cython.final
cdef class Window:
    """What all copies of one `Win` share. `state` has whatever is not needed once an operation."""

    def __init__(self, Peers peers not None, Locks locks not None, Attachments attachments, state):
        self.peers, self.locks, self.attachments, self.state = peers, locks, attachments, state
        self.fences, self.size, self.groups = Fences(peers), peers.size, {}

    cdef int check_free(self) except -1:
        """Raise if an epoch is open; otherwise finish what failed calls may have left."""
        self.require_no_access()
        if self.posted is not None:
            wrong_epoch("an exposure epoch is open: Post has had no Wait")
        self.finish()
        return self.locks.settle()

    cpdef int finish(self) except -1:
        return self.peers.complete_all(False)

    cdef int discard(self) except -1:
        self.closed, self.attachments, self.state = "the window has been freed", None, None
        self.peers.close()
        self.peers = self.locks = self.fences = None
        return 0

    cdef Peer peer(self, int rank):
        if not 0 <= rank < self.size:
            raise Error(MPI.ERR_RANK, f"rank {rank} is not among the window's ranks 0..{self.size - 1}")
        return peer_of(self.peers, rank)

    cdef Peer unlocked_target(self, int rank):
        cdef Peer peer = self.peer(rank)
        if self.fence_state == NO_FENCE or self.locked or self.all_state != UNLOCKED or self.started is not None:
            wrong_epoch(f"no epoch is open on rank {rank}: call Lock, Lock_all, Start or Fence first")
        return peer

    cdef int require_no_access(self) except -1:
        if self.locked or self.all_state != UNLOCKED:
            wrong_epoch("a passive epoch is open: a Lock or Lock_all has had no unlock")
        if self.started is not None:
            wrong_epoch("an access epoch is open: Start has had no Complete")
        if self.fence_state == ACTIVE:
            wrong_epoch("a fence epoch is open: its operations have had no Fence")
        return 0

    cdef int lock(self, int rank, int kind, int assertion) except -1:
        if kind != LOCK_EXCLUSIVE and kind != LOCK_SHARED:
            raise Error(MPI.ERR_LOCKTYPE, f"{kind} is neither LOCK_EXCLUSIVE nor LOCK_SHARED")
        check_assertion(assertion)
        if rank == PROC_NULL:
            return 0
        cdef Peer peer = self.peer(rank)
        if self.all_state != UNLOCKED or self.started is not None or self.fence_state == ACTIVE:
            self.require_no_access()
        if peer.access != CLOSED:
            wrong_epoch(f"rank {rank} is locked already: its epoch is open")
        peer.access, peer.unchecked = LOCKING, assertion & NOCHECK
        self.locked += 1
        try:
            if not peer.unchecked:
                self.locks.lock(peer, kind == LOCK_EXCLUSIVE)
        except BaseException:
            peer.access = CLOSED
            self.locked -= 1
            raise
        # MODE_NOCHECK is a promise that nothing checks, so the accumulate lock is kept in use.
        peer.access = EXCLUSIVE if kind == LOCK_EXCLUSIVE and not peer.unchecked else SHARED
        self.peers.epoch += 1
        return 0

    cdef int unlock(self, int rank) except -1:
        if rank == PROC_NULL:
            return 0
        cdef Peer peer = self.peer(rank)
        if peer.access < SHARED and peer.access != UNLOCKING:
            wrong_epoch(f"rank {rank} is not locked by Lock: no such epoch is open")
        if peer.unchecked:
            peer.complete(False)
            peer.access = CLOSED
        else:
            self.locks.unlock(peer)
        self.locked -= 1
        if peer.unchecked:
            flush(peer, False)
        return peer.report() if peer.listed else 0

    cdef int lock_all(self, int assertion) except -1:
        check_assertion(assertion)
        self.require_no_access()
        self.all_state, self.all_unchecked = CHANGING, assertion & NOCHECK
        try:
            if not self.all_unchecked:
                self.locks.lock_all()
        except BaseException:
            self.all_state = UNLOCKED
            raise
        self.all_state = LOCKED
        self.peers.epoch += 1
        return 0

    cdef int unlock_all(self) except -1:
        if self.all_state != LOCKED:
            wrong_epoch("no Lock_all epoch is open")
        self.peers.complete_all(False)
        self.all_state = UNLOCKED
        if not self.all_unchecked:
            self.locks.unlock_all()
        return self.peers.report_all()

    cdef int flush_target(self, int rank, bint local) except -1:
        if rank == PROC_NULL:
            return 0
        cdef Peer peer = self.peer(rank)
        if self.all_state != LOCKED and peer.access < SHARED:
            wrong_epoch(f"no passive epoch is open on rank {rank}: call Lock or Lock_all first")
        return flush(peer, local)

    cdef int flush_all(self, bint local) except -1:
        if self.all_state != LOCKED and not self.locked:
            wrong_epoch("no passive epoch is open: call Lock or Lock_all first")
        self.peers.complete_all(local)
        return self.peers.report_all()

    cdef int fence(self, int assertion) except -1:
        refusal = None
        try:
            check_assertion(assertion)
            self.fence_state = min(self.fence_state, FENCED)
            self.require_no_access()
            if self.posted is not None:
                wrong_epoch("an exposure epoch is open: Post has had no Wait")
        except MPI.Exception as error:
            refusal = error
        cdef int failed = self.fences.cross(refusal)
        if failed >= 0:
            wrong_epoch(f"the fence failed on rank {failed}")
        self.fence_state = NO_FENCE if assertion & NOSUCCEED else FENCED
        self.peers.epoch += 1
        return 0

    cdef tuple ranks_of(self, group):
        """A group object never changes its members, and the cache holds it, so its identity is a safe key."""
        if not isinstance(group, MPI.Group):
            raise wrong_type("group", MPI.Group, group)
        if not group:
            raise Error(MPI.ERR_GROUP, "the group is null")
        key = <Py_ssize_t><void *>group
        cached = self.groups.get(key)
        if cached is None:
            if len(self.groups) >= CACHED_GROUPS:
                self.groups.clear()
            cached = self.groups[key] = self.state.ranks_of(group), group
        return (<tuple>cached)[0]

    cdef int post(self, group, int assertion) except -1:
        cdef tuple origins = self.ranks_of(group)
        check_assertion(assertion)
        if self.posted is not None:
            wrong_epoch("an exposure epoch is open: Post has had no Wait")
        if self.fence_state == ACTIVE:
            self.require_no_access()
        self.posted = origins
        self.completes += len(origins)
        return 0 if assertion & NOCHECK else active.post(self.peers, origins)

    cdef int start(self, group, int assertion) except -1:
        cdef tuple targets = self.ranks_of(group)
        cdef int rank
        check_assertion(assertion)
        self.require_no_access()
        if not assertion & NOCHECK:
            active.start(self.peers, targets)
        self.started = targets
        for rank in targets:
            peer_of(self.peers, rank).access = STARTED
        self.peers.epoch += 1
        return 0

    cdef int complete(self) except -1:
        if self.started is None:
            wrong_epoch("no access epoch is open: call Start first")
        active.complete(self.peers, self.started)
        self.started = None
        return self.peers.report_all()

    cdef bint test(self, bint block) except -1:
        if self.posted is None:
            wrong_epoch("no exposure epoch is open: call Post first")
        if not active.completed(self.peers, self.completes, block, self.posted[0] if len(self.posted) == 1 else ANYONE):
            self.peers.watch.progress()
            return False
        self.posted = None
        return True
