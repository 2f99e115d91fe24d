"""Checks one origin's operations on one target. It holds each back for as long as MPI allows.

At a flush they take effect: see effects.pyx. To do that early can hide a race, but never feign one. So that is what
happens when too much is held, or for too long.

The first operations of a line, and ever fewer later ones, are *careful*: they read the target's bytes, to find stores,
even if that costs round trips.
"""

cimport cython

from osc_rdma._core.submit cimport check_range, start_unobserved
from osc_rdma._core.target cimport STARTED, mark_dirty
from osc_rdma._datatypes.layout cimport OP_NO_OP, OP_REPLACE, Span, contiguous
from osc_rdma._datatypes.reduction cimport element_size
from osc_rdma._diagnosis.races cimport order
from osc_rdma._diagnosis.races.accesses cimport (
    ATOMIC_READ, ATOMIC_WRITE, EARLY_EFFECTS, EXCLUSIVE_HOLD, PASSIVE, READ, SHARED_HOLD, UNGUARDED_BUFFERS, WRITE,
    Access, cover_bytes, miss,
)
from osc_rdma._diagnosis.races.effects cimport LONGEST_FLAG
from osc_rdma._diagnosis.races.operation cimport ends_in_poison, is_passed_poison
from osc_rdma._diagnosis.sites cimport current_site, find_site, is_careful_turn
from osc_rdma._system.atomics cimport now, peek, poke
from osc_rdma._transports.endpoint cimport Completion, Part
from osc_rdma._transports.transfer cimport GET, ON_DEVICE, PUT, Transfer, has_device_operand

from osc_rdma._diagnosis import intent

cdef enum:
    MOST_HELD = 4096              # operations on one target
    OVERHEAD = 512                # bytes of memory for each
    MOST_GUARDED = 16777216       # bytes of one operation
    MOST_HELD_BYTES = 134217728   # of this process
    LONGEST_HELD = 1_000_000_000  # nanoseconds

cdef i64 held_bytes = 0
cdef i64 asked = 0        # so many operations had begun when the program last asked after a request
cdef set holding = set()  # the checkers that may have operations
cdef set intending = intent.threads


@cython.final
cdef class Scope:
    """What the checkers of one domain share."""

    def __init__(self, Board board not None):
        self.domain, self.board = board.domain, board
        self.checkers, self.under_all = {}, []
        self.domain.defers = False  # its thread would take a target's locks in the other order than a checker does

    def for_peer(self, Peer peer not None):
        return self.checkers.get(peer.rank) or self.checkers.setdefault(peer.rank, Checker(self, peer))

    def close(self):
        holding.difference_update(self.checkers.values())
        self.checkers.clear()
        self.board.close()


@cython.final
cdef class Checker(Endpoint):
    def __init__(self, Scope scope not None, Peer peer not None):
        self.scope, self.peer, self.rank, self.ledger = scope, peer, peer.rank, scope.board.ledger(peer.rank)
        self.guard = Guard(scope.domain.team, reentrant=True, compiled=not scope.domain.has_own_atomics)
        self.held, self.effects = [], Effects(scope.board, peer)

    cdef int start(self, Transfer *transfer) except -1:
        cdef bint polls = False
        cdef Site site = find_site(&polls)
        check_range(self.peer, transfer)
        self.guard.acquire()
        try:
            if self.effects.is_busy:  # this is a signal handler
                return start_unobserved(self.peer, transfer)
            return hold_back(self, transfer, site, polls or (len(intending) and intent.is_intended()))
        finally:
            self.guard.release()

    cdef int complete_all(self, bint local) except -1:
        return finish(self, local) if self.peer.holds_back else 0

    cdef bint drive(self, Part part, Completion completion, bint block) except -1:
        """Our own threads and tests leave a careful operation unfinished, so that a missing wait shows."""
        cdef Operation operation = <Operation>part.request
        cdef bint is_due = block or operation.is_done or operation.access.operation <= asked
        if operation.is_careful and not (is_due or operation.is_moved):
            return False
        finish(self, completion.local)
        return True

    cdef int begin_hold(self, Site site, bint is_exclusive, bint is_unchecked) except -1:
        """Two holds that race show a false MODE_NOCHECK."""
        cdef Operation hold = new_operation(self, site, EXCLUSIVE_HOLD if is_exclusive else SHARED_HOLD, -1, 0)
        hold.access.is_unchecked = is_unchecked
        self.hold = hold
        return 0

    cdef int end_hold(self) except -1:
        """A flush must follow, before the lock is released."""
        cdef Operation hold = self.hold
        if hold is not None:
            self.guard.acquire()
            try:
                self.hold = None
                keep(self, hold)
            finally:
                self.guard.release()
        return 0


cdef Operation new_operation(Checker self, Site site, int use, i64 low, i64 high):
    cdef Operation operation = Operation.__new__(Operation)
    self.scope.board.describe(&operation.access, use, site.key)
    cover_bytes(&operation.access, low, high)
    operation.size = OVERHEAD
    if self.ledger.words.mapped:
        operation.access.moment = self.ledger.length()
    return operation


cdef inline int use_of(const Transfer *transfer) noexcept:
    if transfer.kind == PUT or transfer.kind == GET:
        return WRITE if transfer.kind == PUT else READ
    return ATOMIC_READ if transfer.operator.op == OP_NO_OP else ATOMIC_WRITE


cdef int hold_back(Checker self, const Transfer *transfer, Site site, bint is_intended) except -1:
    cdef bint on_host = not (self.peer.target.memory == ON_DEVICE or has_device_operand(transfer))
    cdef bint is_guarded = on_host and transfer.target.bytes <= MOST_GUARDED
    cdef Operation operation = new_operation(self, site, use_of(transfer), transfer.target.low, transfer.target.high)
    cdef Access *access = &operation.access
    site.uses += 1
    operation.is_careful = is_careful_turn(site.uses)
    operation.is_intended = is_intended
    access.element_size = 1  # the arrays' atomics all go together, whatever types stand for their dtype
    if self.scope.is_window:
        access.epoch = enter_epoch(self, site, transfer)
        if access.use >= ATOMIC_READ:
            access.type = 0 if transfer.operator.op >= OP_REPLACE else transfer.operator.type  # those only move bits
            access.index, access.element_size = transfer.operator.index, element_size(transfer.operator)
    cdef bint reuses = is_guarded and report_reuse(self.scope.board, &transfer.source, &transfer.result, site)
    operation.take(transfer)
    if is_guarded:
        self.effects.prepare(operation)
        operation.guard_buffers()
    if reuses:  # its origin will change, but that is the same race
        operation.origin.bytes = 0
    keep(self, operation)
    if not is_guarded:
        miss(UNGUARDED_BUFFERS)
    if not on_host or len(self.held) >= MOST_HELD or held_bytes > MOST_HELD_BYTES:
        miss(EARLY_EFFECTS if on_host else UNGUARDED_BUFFERS)
        return take_effect(self, False)
    if not is_guarded:
        move_early(self)
    if operation.completion is None or operation.is_done:
        return 0
    if self.effects.is_mapped and not operation.is_careful:
        return take_effect(self, operation.completion.local)
    operation.completion.add(self).request = operation
    return 0


cdef int enter_epoch(Checker self, Site site, const Transfer *transfer) except? -1:
    """Return the active epoch that alone can complete this transfer, or PASSIVE."""
    cdef Scope scope = self.scope
    cdef bint has_own_completion = transfer.completion or transfer.notify
    if scope.lock_all is not None and self.hold is None:
        self.begin_hold(scope.lock_all, False, scope.is_all_unchecked)
        scope.under_all.append(self)
    if scope.lock_all is not None or self.peer.target.access > STARTED:
        return PASSIVE
    if self.peer.target.access == STARTED:
        return PASSIVE if has_own_completion else self.exposure
    scope.fenced = site
    if scope.lock is not None:
        rank = scope.domain.rank
        heading = "an operation has no epoch: a lock has ended that of the last Fence, and MPICH refuses this"
        scope.board.races.misuse(heading, (rank, "locks", scope.lock.key), (rank, "begins an operation", site.key))
    return PASSIVE if has_own_completion else scope.fence


cdef int keep(Checker self, Operation operation) except -1:
    if not self.held:
        self.held_since = 0
        holding.add(self)
    self.held.append(operation)
    poke(&held_bytes, held_bytes + operation.size)
    self.peer.holds_back = True
    mark_dirty(&self.peer.target)
    return 0


cdef bint report_reuse(Board board, const Span *source, const Span *result, Site site) except -1:
    """Whether one of a new call's buffers is the result of an unfinished operation, or its source a copy of that."""
    cdef Checker checker
    cdef Operation earlier
    for checker in list(holding) if ends_in_poison(source) or ends_in_poison(result) else ():
        for earlier in checker.held[:]:
            if earlier.is_poisoned and (
                meet(&earlier.transfer.result, source) or meet(&earlier.transfer.result, result)
            ):
                earlier.is_poisoned = False
                races = checker.scope.board.races
                earlier.report(races, checker.rank, "a result buffer is reused", "reuses its buffer", site)
                return True
    if is_passed_poison(source):
        heading = "a result has been read before its operation was complete"
        board.races.misuse(heading, (board.domain.rank, "passes its poison on", site.key))
    return False


def check_sent(Board board not None, data):
    """For a contiguous buffer that the program gives to mpi4py."""
    cdef Span source, nothing
    contiguous(&source, data.address, data.nbytes, NULL)
    contiguous(&nothing, 0, 0, NULL)
    report_reuse(board, &source, &nothing, current_site())


def note_test():
    """The program asks after a request of ours."""
    global asked
    asked = order.operations


cdef inline bint meet(const Span *first, const Span *second) noexcept:
    return not (first.shape or second.shape) and max(first.low, second.low) < min(first.high, second.high)


cdef int finish(Checker self, bint local, bint is_early=False) except -1:
    self.guard.acquire()
    try:
        if self.effects.is_busy or not self.held:
            return 0
        return move_early(self) if is_early else take_effect(self, local)
    finally:
        self.guard.release()


cdef list due_at_origin(Checker self):
    """Those that a local flush needs: all with a result, and the accumulates that must not be overtaken."""
    cdef Operation operation
    cdef list due = []
    cdef bint is_fetched = False
    for operation in reversed(self.held):
        is_fetched |= operation.has_result and operation.access.use != READ
        if operation.has_result or (is_fetched and operation.access.use == ATOMIC_WRITE):
            due.append(operation)
    due.reverse()
    return due


cdef int take_effect(Checker self, bint local) except -1:
    """With the guard. After an interrupt, this may be called again."""
    cdef list due = due_at_origin(self) if local else self.held
    cdef Operation operation
    try:
        if due:
            self.effects.run(due)
    finally:
        drop_done(self)
    for operation in self.held:
        operation.release_origin(self.scope.board.races, self.rank)
    return 0


cdef int move_early(Checker self) except -1:
    """With the guard. Gets, and puts that are no flags, stay held: they are entered again when they are completed."""
    cdef Operation operation
    cdef list due = [operation for operation in self.held if not operation.is_moved]
    try:
        if due:
            self.effects.run(due)
        for operation in due:
            if operation.access.use == READ or (
                operation.access.use == WRITE and operation.transfer.target.bytes > LONGEST_FLAG
            ):
                operation.is_done, operation.is_moved = False, True
                operation.before, operation.access.is_hashed = None, False
            elif operation.access.use <= ATOMIC_WRITE:
                miss(EARLY_EFFECTS)
    finally:
        self.held_since = 0
        drop_done(self)
    return 0


cdef inline int drop_done(Checker self) except -1:
    cdef Operation operation
    cdef list left = []
    for operation in self.held:
        if operation.is_done:
            poke(&held_bytes, held_bytes - operation.size)
        else:
            left.append(operation)
    self.peer.holds_back = len(left) > 0
    self.held = left  # last: to drop an operation may run the program's code
    return 0


cdef bint holds_any() noexcept nogil:
    return peek(&held_bytes) != 0


cdef int release_overdue() except -1:
    """Let operations take effect that nobody flushes: the program may be waiting for them, as it can on any MPI."""
    cdef Checker checker
    for checker in list(holding):
        if not checker.held:
            holding.discard(checker)
        elif not checker.held_since:
            checker.held_since = now()
        elif now() - checker.held_since >= LONGEST_HELD:
            domain = checker.scope.domain
            if domain.closed is None and (domain.team.threaded or not domain.has_own_atomics):
                finish(checker, False, is_early=True)
    return 0
