"""Checks one origin's operations on one target. It holds each back for as long as MPI allows.

At a flush they *take effect*: their accesses go into the target's ledger, are compared with each other and with what
others have entered meanwhile, and only then move their bytes. Taking effect early can hide a race, but never feign one.
So that is what happens when too much is held, or for too long.

Some operations are *careful*: they are drawn out, and they read the ledger and the target's bytes as they begin, even
if that costs round trips.
"""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.ref cimport PyObject

from osc_rdma._core.flush cimport complete_transfers
from osc_rdma._core.submit cimport check_range, start_unobserved
from osc_rdma._core.target cimport STARTED, mark_dirty
from osc_rdma._datatypes.layout cimport OP_NO_OP, OP_REPLACE
from osc_rdma._datatypes.reduction cimport element_size
from osc_rdma._diagnosis.races.accesses cimport (
    ATOMIC_READ, ATOMIC_WRITE, EXCLUSIVE_HOLD, EXPOSED, PASSIVE, READ, SHARED_HOLD, UNSEEN_WRITE, WRITE, Access, writes,
)
from osc_rdma._diagnosis.races.ledger cimport CAPACITY
from osc_rdma._diagnosis.races.operation cimport bytes_at, differs, ends_in_poison, is_all_poison
from osc_rdma._diagnosis.sites cimport current_site, delay_for, find_site
from osc_rdma._system.atomics cimport now, peek, poke
from osc_rdma._transports.endpoint cimport Completion, Part, new_completion
from osc_rdma._transports.transfer cimport GET, MAPPED, ON_DEVICE, PUT, Transfer, describe_bytes, has_device_operand

import functools

from mpi4py import MPI

from osc_rdma._system.wait import until

cdef enum:
    MOST_HELD = 4096              # operations on one target
    MOST_RUNS = 256               # of an operation that is not careful
    MOST_SUSPECTS = 64            # among those of one flush
    MOST_WATCHED = 65536          # bytes of the target, of an operation that is not careful
    MOST_GUARDED = 16777216       # bytes of one operation
    MOST_HELD_BYTES = 134217728   # of this process
    LONGEST_HELD = 1_000_000_000  # nanoseconds

cdef i64 operations = 0, held_bytes = 0
cdef set holding = set()  # the checkers that may have operations


@cython.final
cdef class Scope:
    """What the checkers of one domain share."""

    def __init__(self, Domain domain not None, Domain ledgers not None, races):
        self.domain, self.ledgers, self.races = domain, ledgers, races
        self.checkers, self.under_all = {}, []
        domain.defers = False  # its thread would take a target's locks in the other order than a checker does

    def for_peer(self, Peer peer not None):
        return self.checkers.get(peer.rank) or self.checkers.setdefault(peer.rank, Checker(self, peer))

    def close(self):
        holding.difference_update(self.checkers.values())
        self.checkers.clear()
        self.ledgers.close("the window has been freed")


@cython.final
cdef class Checker(Endpoint):
    def __init__(self, Scope scope not None, Peer peer not None):
        self.scope, self.peer, self.rank, self.ledger = scope, peer, peer.rank, Ledger(scope.ledgers, peer.rank)
        self.guard = Guard(scope.domain.team, reentrant=True, compiled=not scope.domain.has_own_atomics)
        self.held, self.accesses = [], Accesses()

    cdef int start(self, Transfer *transfer) except -1:
        cdef bint polls = False
        cdef Site site = find_site(&polls)
        check_range(self.peer, transfer)
        if polls and transfer.kind == GET:
            return start_unobserved(self.peer, transfer)
        self.guard.acquire()
        try:
            if self.is_busy:  # this is a signal handler
                return start_unobserved(self.peer, transfer)
            return hold_back(self, transfer, site)
        finally:
            self.guard.release()

    cdef int complete_all(self, bint local) except -1:
        return finish(self, local) if self.peer.holds_back else 0

    cdef bint drive(self, Part part, Completion completion, bint block) except -1:
        cdef Operation operation = <Operation>part.request
        if not (block or operation.is_done or operation.due <= now()):
            return False
        finish(self, completion.local)
        return True

    cdef int begin_hold(self, Site site, bint is_exclusive, bint is_unchecked) except -1:
        """Locks that are truly taken never meet. So two holds that conflict show a false MODE_NOCHECK."""
        cdef Operation hold = new_operation(self, site, EXCLUSIVE_HOLD if is_exclusive else SHARED_HOLD, -1, 0)
        cdef i64 delay = delay_for(site)
        note_moment(self, hold, is_careful=delay != 0)
        if delay and is_unchecked:
            hold.due = now() + delay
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


cdef inline bint is_mapped(Checker self) noexcept:
    return self.peer.target.memory == MAPPED


cdef Operation new_operation(Checker self, Site site, int use, i64 low, i64 high):
    global operations
    cdef Operation operation = Operation.__new__(Operation)
    cdef Access *access = &operation.access
    operations += 1
    access.low, access.high, access.length, access.stride = low, high, high - low, high - low
    access.site, access.operation, access.rank = site.key, operations, self.scope.domain.rank
    access.use, access.is_own = use, True
    return operation


cdef inline int note_moment(Checker self, Operation operation, bint is_careful) except -1:
    """Unless it waits for the answer, the target may count entries that others make after this call has returned."""
    if is_careful or self.ledger.words.mapped:
        operation.access.moment = self.ledger.length()
    else:
        operation.length = self.ledger.begin_length()
    return 0


cdef inline int use_of(const Transfer *transfer) noexcept:
    if transfer.kind == PUT or transfer.kind == GET:
        return WRITE if transfer.kind == PUT else READ
    return ATOMIC_READ if transfer.operator.op == OP_NO_OP else ATOMIC_WRITE


cdef int hold_back(Checker self, const Transfer *transfer, Site site) except -1:
    cdef bint on_host = not (self.peer.target.memory == ON_DEVICE or has_device_operand(transfer))
    cdef bint is_guarded = on_host and transfer.target.bytes <= MOST_GUARDED
    cdef i64 delay = delay_for(site)
    cdef Operation operation = new_operation(self, site, use_of(transfer), transfer.target.low, transfer.target.high)
    cdef Access *access = &operation.access
    access.element_size = 1  # the arrays' atomics all go together, whatever types stand for their dtype
    if self.scope.is_window:
        access.epoch = enter_epoch(self, site, transfer)
        if access.use >= ATOMIC_READ:
            access.type = 0 if transfer.operator.op >= OP_REPLACE else transfer.operator.type  # those only move bits
            access.index, access.element_size = transfer.operator.index, element_size(transfer.operator)
    cdef bint may_reuse = is_guarded and (ends_in_poison(&transfer.source) or ends_in_poison(&transfer.result))
    cdef bint reuses = may_reuse and report_reuse(transfer, site)
    if is_guarded and access.use != ATOMIC_READ and (delay or is_cheap_to_watch(self, transfer)):
        if self.ledger.is_quiet(&access.moment):
            operation.before = read_target(self, &transfer.target)
    else:
        note_moment(self, operation, is_careful=delay != 0)
    operation.take(transfer, is_guarded)
    if delay:  # only now: the reads above may have had to connect, which can take longer than the delay
        operation.due = now() + delay
    if reuses:  # its origin will change, but that is the same race
        operation.origin.bytes = 0
    keep(self, operation)
    if not is_guarded or len(self.held) >= MOST_HELD or held_bytes > MOST_HELD_BYTES:
        take_effect(self, False)
    elif operation.completion is not None and is_mapped(self) and not delay:
        take_effect(self, operation.completion.local)
    elif operation.completion is not None:
        operation.completion.add(self).request = operation
    return 0


cdef inline bint is_cheap_to_watch(Checker self, const Transfer *transfer) noexcept:
    if not (is_mapped(self) and self.ledger.words.mapped):
        return False
    return transfer.target.shape == NULL and transfer.target.bytes <= MOST_WATCHED


cdef i64 enter_epoch(Checker self, Site site, const Transfer *transfer) except -2:
    """Return the active epoch that alone can complete this transfer, or PASSIVE."""
    cdef Scope scope = self.scope
    cdef bint has_own_completion = transfer.completion or transfer.notify
    if scope.lock_all is not None and self.hold is None:
        self.begin_hold(scope.lock_all, False, scope.is_all_unchecked)
        scope.under_all.append(self)
    if scope.lock_all is not None or self.peer.target.access > STARTED:
        return PASSIVE
    if self.peer.target.access == STARTED:
        return PASSIVE if has_own_completion else EXPOSED
    scope.fenced = site
    if scope.lock is not None:
        rank = scope.domain.rank
        scope.races.misuse("an operation has no epoch: a lock has ended that of the last Fence, and MPICH refuses this",
                           (rank, "locks", scope.lock.key), (rank, "begins an operation", site.key))
    return PASSIVE if has_own_completion else scope.fence


cdef int keep(Checker self, Operation operation) except -1:
    if not self.held:
        self.held_since = 0
        holding.add(self)
    self.held.append(operation)
    poke(&held_bytes, held_bytes + operation.size())
    self.peer.holds_back = True
    mark_dirty(&self.peer.target)
    return 0


cdef bint report_reuse(const Transfer *transfer, Site site) except -1:
    """Whether a buffer of the new transfer is the result of an unfinished one."""
    cdef Checker checker
    cdef Operation earlier
    for checker in list(holding):
        for earlier in checker.held[:]:
            if earlier.is_poisoned and (
                meet(&earlier.transfer.result, &transfer.source) or meet(&earlier.transfer.result, &transfer.result)
            ):
                earlier.is_poisoned = False
                report_buffer(checker, earlier, "a result buffer is reused", "reuses its buffer", site)
                return True
    return False


cdef inline bint meet(const Span *first, const Span *second) noexcept:
    return not (first.shape or second.shape) and max(first.low, second.low) < min(first.high, second.high)


cdef int report_buffer(Checker self, Operation operation, str fault, str verb, Site site) except -1:
    self.scope.races.buffer(fault, self.rank, operation.access, verb, site.key)
    return 0


cdef bytes read_target(Checker self, const Span *span):
    if is_mapped(self):
        return bytes_at(span, self.peer.target.shift)
    cdef bytes found = PyBytes_FromStringAndSize(NULL, span.bytes)
    cdef Transfer transfer
    cdef Completion completion = new_completion(True, self.scope.domain)  # which also raises a refusal
    describe_bytes(&transfer, GET, 0, <i64><char *>found, span.bytes, <PyObject *>found)
    transfer.target, transfer.completion, transfer.is_uncounted = span[0], <PyObject *>completion, True
    cdef bint was_busy = self.is_busy
    self.is_busy = True
    try:
        start_unobserved(self.peer, &transfer)
        completion.wait()
    finally:
        self.is_busy = was_busy
    return found


cdef bint has_target_changed(Checker self, Operation operation) except -1:
    cdef const Span *span = &operation.transfer.target
    if is_mapped(self):
        return differs(span, self.peer.target.shift, operation.before)
    try:
        return read_target(self, span) != operation.before
    except MPI.Exception:  # the operation itself will fail too
        return False


cdef int wait_until(Domain domain, i64 time) except -1:
    until(lambda: now() >= time, domain.team)
    return 0


cdef int finish(Checker self, bint local) except -1:
    self.guard.acquire()
    try:
        return 0 if self.is_busy or not self.held else take_effect(self, local)
    finally:
        self.guard.release()


cdef list due_at_origin(Checker self):
    """Those that a local flush needs: all with a result, and the accumulates that must not be overtaken."""
    cdef Operation operation
    cdef list due = []
    cdef bint is_fetched = False
    for operation in reversed(self.held):
        is_fetched |= operation.transfer.result.bytes and operation.access.use != READ
        if operation.transfer.result.bytes or (is_fetched and operation.access.use == ATOMIC_WRITE):
            due.append(operation)
    due.reverse()
    return due


cdef int take_effect(Checker self, bint local) except -1:
    """With the guard. After an interrupt, this may be called again."""
    cdef list due = due_at_origin(self) if local else self.held
    cdef Operation operation
    cdef i64 entered = 0
    self.is_busy = True
    try:
        if due:
            compare(self, due, &entered)
            for operation in due:
                apply(self, operation)
            if not is_mapped(self) or self.scope.domain.has_own_atomics:
                complete_transfers(&self.peer.target, False, True)  # the target's counts stay, as it `holds_back`
    finally:
        self.is_busy = False
        drop_done(self)
        if entered:
            self.ledger.confirm(entered)
    for operation in self.held:
        release_origin(self, operation)
    return 0


cdef inline int drop_done(Checker self) except -1:
    cdef Operation operation
    cdef list left = []
    for operation in self.held:
        if operation.is_done:
            poke(&held_bytes, held_bytes - operation.size())
        else:
            left.append(operation)
    self.peer.holds_back = len(left) > 0
    self.held = left  # last: to drop an operation may run the program's code
    return 0


cdef int compare(Checker self, list due, i64 *entered) except -1:
    """Enter the operations' accesses, and report what they conflict with."""
    cdef Accesses accesses = self.accesses
    cdef Operation operation
    cdef list suspects = []
    cdef i64 latest = 0, oldest = -1, position
    for operation in due:
        latest = max(latest, operation.due)
    if latest:
        wait_until(self.scope.domain, latest)
    accesses.count = 0
    for operation in due:
        if operation.is_entered:
            continue
        if operation.length is not None:
            operation.access.moment = self.ledger.words.endpoint.finish(operation.length)
        oldest = operation.access.moment if oldest < 0 else min(oldest, operation.access.moment)
        list_accesses(accesses, operation)
        # Before the entry, so that any operation which has made the change precedes that in the ledger.
        if operation.before is not None and has_target_changed(self, operation):
            suspects.append(operation)
    if oldest < 0:
        return 0
    position = self.ledger.enter(accesses)
    entered[0] = accesses.count
    for operation in due:
        operation.is_entered = True
    cdef bint is_whole = oldest >= position or self.ledger.add_entries(oldest, position, accesses, True)
    if accesses.count > 1:
        accesses.find_conflicts(functools.partial(self.scope.races.conflict, self.rank))
    for operation in suspects[:MOST_SUSPECTS] if is_whole and suspects else ():
        if not accesses.has_foreign_write(&operation.access):
            self.scope.races.store(self.rank, operation.access, current_site().key)
    return 0


cdef int list_accesses(Accesses accesses, Operation operation) except -1:
    """What has too many blocks for the ledger is not seen."""
    cdef i64 most = min(CAPACITY // 2 if operation.due else MOST_RUNS, CAPACITY // 2 - accesses.count)
    cdef Access *access
    if operation.transfer.target.shape == NULL:
        accesses.extend(1)[0] = operation.access
    elif not accesses.add_blocks(&operation.access, &operation.transfer.target, most) and writes(&operation.access):
        access = accesses.extend(1)
        access[0] = operation.access
        access.use = UNSEEN_WRITE
    return 0


cdef int release_origin(Checker self, Operation operation) except -1:
    if operation.origin.bytes and differs(&operation.origin, 0, operation.source):
        report_buffer(self, operation, "an origin buffer is changed", "completes that", current_site())
    operation.origin.bytes = 0
    return 0


cdef int apply(Checker self, Operation operation) except -1:
    cdef Completion own = None
    release_origin(self, operation)
    if operation.is_poisoned and not is_all_poison(&operation.transfer.result):
        report_buffer(self, operation, "a result buffer is written", "completes that", current_site())
    operation.is_done = True
    if not operation.transfer.target.bytes:  # a hold
        return 0
    if operation.completion is not None and self.peer.regions is not None:  # whose refusal is for that alone
        own = new_completion(False, self.scope.domain)
        operation.transfer.completion = <PyObject *>own
    try:
        start_unobserved(self.peer, &operation.transfer)
        return 0 if own is None else own.wait()
    except MPI.Exception as error:
        if operation.completion is not None:
            operation.completion.error = error
        elif self.peer.late_error is None:
            self.peer.late_error = error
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
                finish(checker, False)
    return 0
