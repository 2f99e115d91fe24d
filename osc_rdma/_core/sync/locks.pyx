"""Window locks: which lock words each call takes. lock_queue.pyx waits for them.

Each rank has a lock word, its lock. Where the ranks of a host map each other's control blocks, there is one more, the
host lock, which admits either `Lock_all` holders or holders of exclusive locks on the host's ranks.

                    with host locks                              without
    shared Lock     the target's lock, as a reader               the same
    exclusive Lock  the target's lock, then its host lock        the target's lock
    Lock_all        every host lock, as a reader                 every rank's lock, as a reader

The host lock lies in the control block of the host's first rank, but never needs that rank: its neighbours map it, and
each of them serves it to other hosts as if it lay in its own block.
"""

cimport cython

from osc_rdma._core.domain cimport peer_of
from osc_rdma._core.flush cimport complete_transfers
from osc_rdma._core.sync.lock_queue cimport OwnRequest, ProxyRequest
from osc_rdma._core.sync.pscw cimport finish_and_signal
from osc_rdma._core.sync.remote_counters cimport HOST_LOCK, LOCK, begin_add, signal
from osc_rdma._core.target cimport CLOSED, SHARED, UNLOCKING, is_pending
from osc_rdma._memory.lock_protocol cimport EXCLUSIVELY, HURRIED, WITH_HOST_LOCK, Role, host_writer, reader, writer
from osc_rdma._system cimport atomics
from osc_rdma._system.atomics cimport i64
from osc_rdma._system.wait cimport glance, spin_while_set

cdef enum:
    TURNS_BEFORE_QUEUEING = 64  # a microsecond or two: a short hold ends sooner than a queue is joined and left

cdef i64 held = 0  # locks of this process, in all its windows


@cython.final
cdef class Locks:
    def __init__(self, Domain domain not None):
        self.domain, self.team, self.has_host_locks = domain, domain.team, domain.plan.has_host_locks
        self.one_host_lock = self.has_host_locks and not self.team.spans_hosts
        self.unreleased, self.far_host_locks = [], set()
        domain.locks = self

    cdef int lock(self, Peer peer, bint exclusive) except -1:
        global held
        cdef RemoteCounters control = peer.control
        cdef const Role *role = &writer if exclusive else &reader
        cdef RemoteCounters host_lock = host_lock_of(self, control) if exclusive and self.has_host_locks else None
        cdef OwnRequest request
        cdef int wish
        release_leftovers(self)
        if not control.mapped and control.endpoint.applies:
            wish = EXCLUSIVELY * exclusive | WITH_HOST_LOCK * (host_lock is not None) | HURRIED * (held > 0)
            ProxyRequest(control, wish).acquire(self.unreleased)
        elif not (control.mapped and enter_both(control, role, host_lock)):
            request = OwnRequest(2, held > 0, control.mapped != NULL)
            request.add_lock_word(control, LOCK, role)
            if host_lock is not None:
                request.add_lock_word(host_lock, HOST_LOCK, &host_writer)
            request.acquire(self.unreleased)
        peer.holds_alone, peer.holds_host_lock = exclusive, host_lock is not None
        held += 1
        return 0

    cdef int unlock(self, Peer peer) except -1:
        """Complete the peer's transfers and release its lock. After an interrupt, this may be called again."""
        global held
        if peer.target.access != UNLOCKING:
            if peer.holds_host_lock:
                leave_host_lock(self, peer)
                peer.holds_host_lock = False
            finish_and_signal(peer, LOCK, -(writer.hold if peer.holds_alone else reader.hold), False)
            peer.target.access = UNLOCKING
            held -= 1
            if peer.control.mapped and atomics.peek(<i64 *>(peer.control.mapped + LOCK)):
                glance()  # the next in the queue may be a proxy in this process
        complete_transfers(&peer.target, False, True)
        peer.target.access = CLOSED
        return 0

    cdef int lock_all(self) except -1:
        global held
        cdef OwnRequest request = None
        cdef RemoteCounters words
        release_leftovers(self)
        if not (self.one_host_lock and enter(own_host_lock(self), HOST_LOCK, &reader)):
            request = OwnRequest(len(everyone_of(self)), held > 0, self.one_host_lock)
            for words in everyone_of(self):
                request.add_lock_word(words, HOST_LOCK if self.has_host_locks else LOCK, &reader)
            request.acquire(self.unreleased)
        self.all_held, self.holds_all = request, True
        held += 1
        return 0

    cdef int unlock_all(self) except -1:
        global held
        cdef LockRequest request = self.all_held
        self.all_held, self.holds_all = None, False
        held -= 1
        if request is None:
            return signal(self.host_lock, HOST_LOCK, -reader.hold)
        request.give_up(self.unreleased)
        glance()
        return 0

    cdef list held_lock_words(self):
        """Each as its control block, its offset there, and whether it is held as a reader."""
        cdef Peer peer
        cdef list lock_words = []
        if self.holds_all:
            lock_words = [(words, HOST_LOCK if self.has_host_locks else LOCK, True) for words in everyone_of(self)]
        for peer in self.domain.touched:
            if peer.target.access >= SHARED and not peer.unchecked:
                lock_words.append((peer.control, LOCK, not peer.holds_alone))
                if peer.holds_host_lock:
                    lock_words.append((host_lock_of(self, peer.control), HOST_LOCK, False))
        return lock_words

    cpdef int wait_for_releases(self) except -1:
        """Before the window is freed, wait until the host locks of other hosts have had all that this rank sent them.

        A late release is harmless at a rank that has freed the window. But the rank that serves a host lock may free it
        later than the rank that owns the host lock's memory, and would write there.
        """
        cdef RemoteCounters words
        release_leftovers(self)
        questions = [(words, begin_add(words, HOST_LOCK, 0)) for words in list(self.far_host_locks)]
        for words, _ in questions:
            words.endpoint.send()
        for words, question in questions:
            words.endpoint.finish(question)
        return 0

    def acquire_mutex(self):
        """Rank 0's lock, for a client without epochs. It keeps out only those who also take it."""
        self.domain.require_open()
        cdef Peer first = peer_of(self.domain, 0)
        if first.target.access == UNLOCKING:  # an interrupted release
            self.unlock(first)
        self.lock(first, True)
        first.target.access = SHARED  # others may still accumulate
        if self.domain.observer is not None:
            self.domain.observer.note("acquired_mutex")

    def release_mutex(self):
        """Unless it is not held."""
        cdef Peer first = peer_of(self.domain, 0)
        if first.target.access != CLOSED:
            if self.domain.observer is not None:
                self.domain.observer.note("releasing_mutex")
            self.unlock(first)


cdef inline bint enter(RemoteCounters words, i64 lock_word, const Role *role) except -1:
    """Take a mapped lock word if nobody contends, as `lock_protocol.attempt` would."""
    cdef i64 *state = <i64 *>(words.mapped + lock_word)
    cdef i64 rivals = role.conflicts | role.yields_to
    if atomics.peek(state) & rivals:
        spin_while_set(state, rivals, TURNS_BEFORE_QUEUEING)
    if not atomics.fetch_add(state, role.hold) & rivals:
        return True
    signal(words, lock_word, -role.hold)
    return False


cdef inline bint enter_both(RemoteCounters control, const Role *role, RemoteCounters host_lock) except -1:
    """Take a mapped lock, and the host lock unless that is None; or neither."""
    if not enter(control, LOCK, role):
        return False
    if host_lock is None or enter(host_lock, HOST_LOCK, &host_writer):
        return True
    signal(control, LOCK, -role.hold)
    return False


cdef inline int release_leftovers(Locks self) except -1:
    while self.unreleased:
        (<LockRequest>self.unreleased.pop()).give_up(self.unreleased)
    return 0


cdef inline int leave_host_lock(Locks self, Peer peer) except -1:
    """Once the peer's transfers are done. A message waits in the batch for the one that releases the peer's lock."""
    cdef RemoteCounters control = peer.control
    if is_pending(&peer.target) and (control.mapped or not peer.can_follow()):
        complete_transfers(&peer.target, False, True)
    if control.mapped:
        return signal(self.host_lock, HOST_LOCK, -host_writer.hold)
    return peer.endpoint.signal(control.remote, HOST_LOCK, -host_writer.hold, is_pending(&peer.target))


cdef inline RemoteCounters own_host_lock(Locks self):
    if self.host_lock is None:
        self.host_lock = peer_of(self.domain, self.team.neighbours[0]).control
    return self.host_lock


cdef inline RemoteCounters host_lock_of(Locks self, RemoteCounters control):
    """Where to find the host lock of the rank that has this control block."""
    if control.mapped:
        return own_host_lock(self)
    self.far_host_locks.add(control)
    return control


cdef list everyone_of(Locks self):
    """In the same order of hosts, or of ranks, at every origin."""
    cdef int rank
    if self.everyone is None and self.has_host_locks:
        self.everyone = [host_lock_of(self, peer_of(self.domain, rank).control) for rank in self.team.counterparts]
    elif self.everyone is None:
        self.everyone = [peer_of(self.domain, rank).control for rank in range(self.domain.size)]
    return self.everyone
