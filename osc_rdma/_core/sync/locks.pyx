"""Window locks: which doors each call takes. lock_queue.pyx takes them, and says how callers queue.

Each rank has a door, its lock. Where the ranks of a host map each other's control blocks, the host has one more, its
gate, which admits either `Lock_all` holders or holders of exclusive locks on the host's ranks.

                    with gates                                   without
    shared Lock     the target's lock, as a reader               the same
    exclusive Lock  the target's lock, then its host's gate      the target's lock
    Lock_all        every host's gate, as a reader               every rank's lock, as a reader

The gate lies in the control block of the host's first rank, but never needs that rank: its neighbours map it, and each
of them serves it to other hosts as if it lay in its own block.
"""

cimport cython

from osc_rdma._core.domain cimport peer_of
from osc_rdma._core.flush cimport complete
from osc_rdma._core.sync.lock_queue cimport Role, gate_writer, reader, writer
from osc_rdma._core.sync.pscw cimport finish_and_signal
from osc_rdma._core.sync.remote_counters cimport begin_add, layout, offset_of, signal
from osc_rdma._core.target cimport CLOSED, SHARED, UNLOCKING, is_pending
from osc_rdma._system cimport atomics
from osc_rdma._system.atomics cimport i64
from osc_rdma._system.wait cimport spin_while_set

cdef enum:
    TURNS_BEFORE_QUEUEING = 64  # a microsecond or two: a short hold ends sooner than a queue is joined and left

cdef i64 LOCK = offset_of(&layout().lock), GATE = offset_of(&layout().gate)

cdef i64 held = 0  # locks of this process, in all its windows


@cython.final
cdef class Locks:
    def __init__(self, Domain domain not None):
        self.domain, self.team, self.gated = domain, domain.team, domain.plan.has_gates
        self.one_gate = self.gated and not self.team.spans_hosts
        self.met, self.unreleased, self.far_gates = {}, [], set()
        domain.locks = self

    cdef int lock(self, Peer peer, bint exclusive) except -1:
        global held
        cdef RemoteCounters control = peer.control
        cdef const Role *role = &writer if exclusive else &reader
        cdef RemoteCounters gate = gate_of(self, control) if exclusive and self.gated else None
        cdef Claim claim
        release_leftovers(self)
        if not (control.mapped and enter_both(control, role, gate)):
            claim = Claim(self.met, held > 0)
            claim.add_door(control, LOCK, role)
            if gate is not None:
                claim.add_door(gate, GATE, &gate_writer)
            claim.acquire(control.mapped != NULL, self.unreleased)
        peer.holds_alone, peer.holds_gate = exclusive, gate is not None
        held += 1
        return 0

    cdef int unlock(self, Peer peer) except -1:
        """Complete the peer's transfers and release its lock. After an interrupt, this may be called again."""
        global held
        if peer.target.access != UNLOCKING:
            if peer.holds_gate:
                leave_gate(self, peer)
                peer.holds_gate = False
            finish_and_signal(peer, LOCK, -(writer.hold if peer.holds_alone else reader.hold), False)
            peer.target.access = UNLOCKING
            held -= 1
        complete(&peer.target, False, True)
        peer.target.access = CLOSED
        return 0

    cdef int lock_all(self) except -1:
        global held
        cdef Claim claim = None
        cdef RemoteCounters words
        release_leftovers(self)
        if not (self.one_gate and enter(own_gate(self), GATE, &reader)):
            claim = Claim(self.met, held > 0)
            for words in everyone_of(self):
                claim.add_door(words, GATE if self.gated else LOCK, &reader)
            claim.acquire(self.one_gate, self.unreleased)
        self.all_held, self.holds_all = claim, True
        held += 1
        return 0

    cdef int unlock_all(self) except -1:
        global held
        cdef Claim claim = self.all_held
        self.all_held, self.holds_all = None, False
        held -= 1
        if claim is None:
            return signal(self.gate, GATE, -reader.hold)
        return claim.give_up(self.unreleased)

    cdef list held_doors(self):
        """Each as its control block, its offset there, and whether it is held as a reader."""
        cdef Peer peer
        cdef list doors = []
        if self.holds_all:
            doors = [(words, GATE if self.gated else LOCK, True) for words in everyone_of(self)]
        for peer in self.domain.touched:
            if peer.target.access >= SHARED and not peer.unchecked:
                doors.append((peer.control, LOCK, not peer.holds_alone))
                if peer.holds_gate:
                    doors.append((gate_of(self, peer.control), GATE, False))
        return doors

    cpdef int wait_for_releases(self) except -1:
        """Before the window is freed, wait until the gates of other hosts have had all that this rank sent them.

        A late release is harmless at a rank that has freed the window. But the rank that serves a gate may free it
        later than the rank that owns the gate's memory, and would write there.
        """
        cdef RemoteCounters words
        release_leftovers(self)
        questions = [(words, begin_add(words, GATE, 0)) for words in list(self.far_gates)]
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

    def release_mutex(self):
        """Unless it is not held."""
        cdef Peer first = peer_of(self.domain, 0)
        if first.target.access != CLOSED:
            self.unlock(first)


cdef inline bint enter(RemoteCounters words, i64 door, const Role *role) except -1:
    """Take a mapped door if nobody contends, as `Claim.attempt` would."""
    cdef i64 *state = <i64 *>(words.mapped + door)
    cdef i64 rivals = role.conflicts | role.yields_to
    if atomics.peek(state) & rivals:
        spin_while_set(state, rivals, TURNS_BEFORE_QUEUEING)
    if not atomics.fetch_add(state, role.hold) & rivals:
        return True
    signal(words, door, -role.hold)
    return False


cdef inline bint enter_both(RemoteCounters control, const Role *role, RemoteCounters gate) except -1:
    """Take a mapped lock, and the gate unless that is None; or neither."""
    if not enter(control, LOCK, role):
        return False
    if gate is None or enter(gate, GATE, &gate_writer):
        return True
    signal(control, LOCK, -role.hold)
    return False


cdef inline int release_leftovers(Locks self) except -1:
    while self.unreleased:
        (<Claim>self.unreleased.pop()).give_up(self.unreleased)
    return 0


cdef inline int leave_gate(Locks self, Peer peer) except -1:
    """Once the peer's transfers are done. A message waits in the batch for the one that releases the peer's lock."""
    cdef RemoteCounters control = peer.control
    if is_pending(&peer.target) and (control.mapped or not peer.can_follow()):
        complete(&peer.target, False, True)
    if control.mapped:
        return signal(self.gate, GATE, -gate_writer.hold)
    return peer.endpoint.signal(control.remote, GATE, -gate_writer.hold, is_pending(&peer.target))


cdef inline RemoteCounters own_gate(Locks self):
    if self.gate is None:
        self.gate = peer_of(self.domain, self.team.neighbours[0]).control
    return self.gate


cdef inline RemoteCounters gate_of(Locks self, RemoteCounters control):
    """Where to find the gate of the host that has this control block."""
    if control.mapped:
        return own_gate(self)
    self.far_gates.add(control)
    return control


cdef list everyone_of(Locks self):
    """In the same order of hosts, or of ranks, at every origin."""
    cdef int rank
    if self.everyone is None and self.gated:
        self.everyone = [gate_of(self, peer_of(self.domain, rank).control) for rank in self.team.counterparts]
    elif self.everyone is None:
        self.everyone = [peer_of(self.domain, rank).control for rank in range(self.domain.size)]
    return self.everyone
