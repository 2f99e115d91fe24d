"""A window's epochs at this rank: which calls are allowed now, and which protocol each one runs."""

cimport cython

from osc_rdma._core.flush cimport COMPLETE, REPORT, complete_transfers, flush, order_mapped, report
from osc_rdma._core.sync cimport pscw
from osc_rdma._core.target cimport CLOSED, EXCLUSIVE, LOCKING, SHARED, UNLOCKING
from osc_rdma._memory.device.foreign cimport ForeignBuffer
from osc_rdma._system.atomics cimport fence_acq_rel, peek
from osc_rdma._system.wait cimport ANYONE
from osc_rdma._window.requests.request cimport complete_flushed, wait_for_workers

from mpi4py import MPI

from osc_rdma._system.errors import Error, wrong_type

cdef int PROC_NULL = MPI.PROC_NULL, LOCK_EXCLUSIVE = MPI.LOCK_EXCLUSIVE, LOCK_SHARED = MPI.LOCK_SHARED
cdef int NOCHECK = MPI.MODE_NOCHECK, NOSUCCEED = MPI.MODE_NOSUCCEED
cdef int ASSERTIONS = NOCHECK | NOSUCCEED | MPI.MODE_NOSTORE | MPI.MODE_NOPUT | MPI.MODE_NOPRECEDE
cdef int DYNAMIC = MPI.WIN_FLAVOR_DYNAMIC
cdef int CACHED_GROUPS = 64


cdef inline void order_unchecked() noexcept:
    """MODE_NOCHECK skips a protocol, whose atomics would have kept the epoch's accesses after the program's own."""
    fence_acq_rel()


cdef int wrong_epoch(str cause) except -1:
    raise Error(MPI.ERR_RMA_SYNC, cause)


cdef inline int require_no_exposure(Epochs window) except -1:
    return 0 if window.posted is None else wrong_epoch("an exposure epoch is open: Post has had no Wait")


cdef inline int check_assertion(int assertion) except -1:
    if assertion & ~ASSERTIONS:
        raise Error(MPI.ERR_ASSERT, f"{assertion} is not a combination of the MODE_ assertions of windows")
    return 0


cdef inline object publish_before_unlock(Epochs window):
    """Return any failure: the lock must be released all the same."""
    if window.producers or window.domain.opened_devices is not None:
        try:
            window.publish()
        except MPI.Exception as error:
            return error
    return None


cdef tuple translate(group, comm):
    whole = comm.Get_group()
    ranks = group.Translate_ranks(None, whole) if group.size else []
    whole.Free()
    if MPI.UNDEFINED in ranks:
        raise Error(MPI.ERR_GROUP, f"member {ranks.index(MPI.UNDEFINED)} of the group is not a rank of the window")
    return tuple(ranks)


@cython.final
cdef class Epochs:
    """What all copies of one `Win` share."""

    def __init__(self, Domain domain not None, hints):
        self.domain, self.name = domain, ""
        self.set_hints(hints)
        self.locks, self.fences = Locks(domain), Fences(domain)
        self.checks = None if domain.observer is None else domain.observer.epoch_checks()
        self.size, self.groups = domain.size, {}
        if domain.spec.flavor == DYNAMIC:
            self.attachments = Attachments(domain)
        self.producers = {}
        self.note_producer(domain.memory.view.owner)

    cdef int note_producer(self, owner) except -1:
        if isinstance(owner, ForeignBuffer) and (owner.gpu or (<ForeignBuffer>owner).stream_owner) is not None:
            self.producers.setdefault(owner.address, []).append(owner)
        return 0

    cdef int forget_producer(self, i64 address) except -1:
        """Memory may be attached several times."""
        owners = self.producers.get(address) if self.producers else None
        if owners and owners.pop() and not owners:
            del self.producers[address]
        return 0

    cdef int publish(self) except -1:
        """Before others may see this rank's memory: wait for the kernels on its current streams.

        It is also when device memory that has been detached is let go of, here and at its owner.
        """
        cdef ForeignBuffer buffer
        cdef Peer peer
        devices = self.domain.opened_devices
        if devices is not None and self.attachments is not None:
            for peer in list(self.domain.touched):
                if peer.device is not None:
                    peer.device.close_mappings(False)
            if devices.withdrawn:
                devices.sweep()
        if self.producers:
            alike = {(<ForeignBuffer>owners[0]).stream_key(): owners[0] for owners in list(self.producers.values())}
            for buffer in alike.values():
                buffer.renewed().wait_for_kernels(self.domain.team)
        return 0

    cpdef set_hints(self, hints):
        self.hints, self.overlaps = hints, hints.overlaps and self.domain.team.threaded

    cpdef Counters counters(self):
        if self.made_counters is None:
            self.made_counters = Counters(self.domain)
        return self.made_counters

    def replace_counters(self, count):
        self.counters().replace(count, self.fences)

    def check_free(self):
        """Raise if an epoch is open; otherwise finish what failed calls may have left."""
        self.require_no_access()
        require_no_exposure(self)
        self.domain.complete_all(False)
        complete_flushed(self.domain, -1)
        wait_for_workers(self.domain)
        self.locks.wait_for_releases()
        if self.made_counters is not None:
            self.made_counters.end_stream_waits(True)

    def discard(self):
        """Collective, once the ranks have agreed to."""
        self.domain.close("the window has been freed")
        self.locks = self.fences = self.attachments = self.made_counters = self.checks = None
        self.producers = {}

    cdef Peer fenced_peer(self, int rank):
        cdef Peer peer = self.domain.checked(rank)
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
        cdef Peer peer = self.domain.checked(rank)
        if self.all_state != UNLOCKED or self.started is not None or self.fence_state == ACTIVE:
            self.require_no_access()
        if peer.target.access != CLOSED:
            wrong_epoch(f"rank {rank} is locked already: its epoch is open")
        peer.target.access, peer.unchecked = LOCKING, assertion & NOCHECK
        self.locked += 1
        try:
            if peer.unchecked:
                order_unchecked()
            else:
                self.locks.lock(peer, kind == LOCK_EXCLUSIVE)
        except BaseException:
            peer.target.access = CLOSED
            self.locked -= 1
            raise
        # MODE_NOCHECK is a promise that nothing checks, so the accumulate lock is kept in use.
        peer.target.access = EXCLUSIVE if kind == LOCK_EXCLUSIVE and not peer.unchecked else SHARED
        self.domain.origin.epoch += 1
        if self.checks is not None:
            try:
                self.checks.locked(peer, kind == LOCK_EXCLUSIVE, assertion)  # it may wait for the target, or rank 0
            except BaseException:
                self.unlock(rank, False)
                raise
        return 0

    cdef int unlock(self, int rank, bint is_checked=True) except -1:
        if rank == PROC_NULL:
            return 0
        cdef Peer peer = self.domain.checked(rank)
        if peer.target.access < SHARED and peer.target.access != UNLOCKING:
            wrong_epoch(f"rank {rank} is not locked by Lock: no such epoch is open")
        failure = publish_before_unlock(self)
        if self.checks is not None and is_checked:
            self.checks.unlocking(peer)
        if peer.unchecked:
            complete_transfers(&peer.target, False, True)
            peer.target.access = CLOSED
        else:
            self.locks.unlock(peer)
        self.locked -= 1
        if peer.unchecked:
            flush(&peer.target, False, True)
        if peek(&peer.target.issued) != peek(&peer.target.reported):
            report(&peer.target, True)
        if failure is not None:
            raise failure
        return 0

    cdef int lock_all(self, int assertion) except -1:
        check_assertion(assertion)
        self.require_no_access()
        self.all_state, self.all_unchecked = CHANGING, assertion & NOCHECK
        try:
            if self.all_unchecked:
                order_unchecked()
            else:
                self.locks.lock_all()
        except BaseException:
            self.all_state = UNLOCKED
            raise
        self.all_state = LOCKED
        self.domain.origin.epoch += 1
        if self.checks is not None:
            try:
                self.checks.locked_all(assertion)  # it may wait for rank 0
            except BaseException:
                self.unlock_all(False)
                raise
        return 0

    cdef int unlock_all(self, bint is_checked=True) except -1:
        if self.all_state != LOCKED:
            wrong_epoch("no Lock_all epoch is open")
        failure = publish_before_unlock(self)
        if self.checks is not None and is_checked:
            self.checks.unlocking_all()
        self.domain.complete_all(False)
        self.all_state = UNLOCKED
        if not self.all_unchecked:
            self.locks.unlock_all()
        self.domain.flush_all(False, REPORT)
        if failure is not None:
            raise failure
        return 0

    cdef int flush_peer(self, int rank, bint local) except -1:
        if rank == PROC_NULL:
            return 0
        if self.all_state == LOCKED and 0 <= rank < self.size and self.domain.table[rank] is None:
            order_mapped(local)  # the program may have stored to a shared window without any operation
            return 0
        cdef Peer peer = self.domain.checked(rank)
        if not may_flush(self, &peer.target):
            wrong_epoch(f"no passive epoch is open on rank {rank}: call Lock or Lock_all first")
        return flush(&peer.target, local, True)

    cdef int flush_all(self, bint local) except -1:
        if not may_flush(self, NULL):
            wrong_epoch("no passive epoch is open: call Lock or Lock_all first")
        return self.domain.flush_all(local, COMPLETE | REPORT)

    cdef int fence(self, int assertion) except -1:
        refusal = None
        try:
            check_assertion(assertion)
            self.fence_state = min(self.fence_state, FENCED)
            self.require_no_access()
            require_no_exposure(self)
            self.publish()
        except MPI.Exception as error:
            refusal = error
        if self.checks is not None:
            self.checks.fencing()
        if refusal is None and self.domain.requests:
            try:  # first, so that a request's failure is the fence's on all ranks
                self.domain.complete_all(False)
                complete_flushed(self.domain, -1)
            except MPI.Exception as error:
                refusal = error
        self.fences.cross(refusal)
        self.fence_state = NO_FENCE if assertion & NOSUCCEED else FENCED
        self.domain.origin.epoch += 1
        if self.checks is not None:
            self.checks.fenced(self.fences.count, assertion)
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
            cached = self.groups[key] = translate(group, self.domain.team.comm), group
        return (<tuple>cached)[0]

    cdef int post(self, group, int assertion) except -1:
        cdef tuple origins = self.ranks_of(group)
        check_assertion(assertion)
        require_no_exposure(self)
        if self.fence_state == ACTIVE:
            self.require_no_access()
        self.publish()
        self.posted = origins
        self.completes += len(origins)
        if assertion & NOCHECK:
            order_unchecked()
        if self.checks is not None:
            self.checks.post(origins, assertion)
        elif not assertion & NOCHECK:
            pscw.post(self.domain, origins)
        return 0

    cdef int start(self, group, int assertion) except -1:
        cdef tuple targets = self.ranks_of(group)
        cdef int rank
        check_assertion(assertion)
        self.require_no_access()
        if assertion & NOCHECK:
            order_unchecked()
        if self.checks is not None:
            self.checks.start(targets, assertion)
        elif not assertion & NOCHECK:
            pscw.start(self.domain, targets)
        self.started = targets
        for rank in targets:
            peer_of(self.domain, rank).target.access = STARTED
        self.domain.origin.epoch += 1
        return 0

    cdef int complete(self) except -1:
        if self.started is None:
            wrong_epoch("no access epoch is open: call Start first")
        if self.checks is not None:
            self.domain.observer.note("completing", self.started)
        pscw.complete(self.domain, self.started)
        self.started = None
        return self.domain.flush_all(False, REPORT)

    cdef bint test(self, bint block) except -1:
        if self.posted is None:
            wrong_epoch("no exposure epoch is open: call Post first")
        if not pscw.completed(self.domain, self.completes, block, self.posted[0] if len(self.posted) == 1 else ANYONE):
            return False
        self.posted = None
        if self.checks is not None:
            self.checks.waited()
        return True
