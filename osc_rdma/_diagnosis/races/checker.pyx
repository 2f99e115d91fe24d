"""Checks one origin's operations on one target. It holds each back for as long as MPI allows.

At a flush they *take effect*: they are stamped, release what others may learn through them, move their bytes, acquire
what they may have learnt, and go into the target's ledger. Taking effect early can hide a race, but never feign one.
So that is what happens when too much is held, or for too long.

The first operations of a line, and ever fewer later ones, are *careful*: they read the target's bytes, to find stores,
even if that costs round trips.
"""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.ref cimport PyObject

from osc_rdma._core.flush cimport complete_transfers
from osc_rdma._core.submit cimport check_range, start_unobserved
from osc_rdma._core.target cimport STARTED, mark_dirty
from osc_rdma._datatypes.layout cimport OP_NO_OP, OP_REPLACE, Span, contiguous
from osc_rdma._datatypes.reduction cimport element_size
from osc_rdma._diagnosis.races cimport order
from osc_rdma._diagnosis.races.accesses cimport (
    ATOMIC_READ, ATOMIC_WRITE, EXCLUSIVE_HOLD, PASSIVE, READ, SHARED_HOLD, UNSEEN_WRITE, WRITE, Access, cover_bytes,
    is_atomic, writes,
)
from osc_rdma._diagnosis.races.ledger cimport CAPACITY, CURRENT, FLAGS, MOST_JOINED, WIDE, WRITTEN, slot_for
from osc_rdma._diagnosis.races.operation cimport bytes_at, differs, ends_in_poison, is_all_poison, is_surely_poison
from osc_rdma._diagnosis.races.stores cimport hash_of
from osc_rdma._diagnosis.sites cimport current_site, find_site
from osc_rdma._system.atomics cimport now, peek, poke
from osc_rdma._transports.endpoint cimport Completion, Part, new_completion
from osc_rdma._transports.transfer cimport GET, MAPPED, ON_DEVICE, PUT, Transfer, describe_bytes, has_device_operand

from mpi4py import MPI

from osc_rdma._diagnosis import intent

cdef enum:
    MOST_HELD = 4096              # operations on one target
    FIRST_USES = 16               # of a line, which are all careful
    MOST_RUNS = 256               # of an operation that is not careful
    MOST_HASHED = 64              # bytes of mapped memory, likewise
    LONGEST_FLAG = 16             # bytes
    MOST_GUARDED = 16777216       # bytes of one operation
    MOST_HELD_BYTES = 134217728   # of this process
    LONGEST_HELD = 1_000_000_000  # nanoseconds

cdef i64 held_bytes = 0
cdef i64 asked = 0        # so many operations had begun when the program last asked after a request
cdef bint may_find_poison = True  # false once that may lie about for a known cause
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
        self.held, self.accesses = [], Accesses()

    cdef int start(self, Transfer *transfer) except -1:
        cdef bint polls = False
        cdef Site site = find_site(&polls)
        check_range(self.peer, transfer)
        self.guard.acquire()
        try:
            if self.is_busy:  # this is a signal handler
                return start_unobserved(self.peer, transfer)
            return hold_back(self, transfer, site, polls or (len(intending) and intent.is_intended()))
        finally:
            self.guard.release()

    cdef int complete_all(self, bint local) except -1:
        return finish(self, local) if self.peer.holds_back else 0

    cdef bint drive(self, Part part, Completion completion, bint block) except -1:
        """Our own threads and tests leave a careful operation unfinished, so that a missing wait shows."""
        cdef Operation operation = <Operation>part.request
        if operation.is_careful and not (block or operation.is_done or operation.access.operation <= asked):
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


cdef inline bint is_mapped(Checker self) noexcept:
    return self.peer.target.memory == MAPPED


cdef Operation new_operation(Checker self, Site site, int use, i64 low, i64 high):
    cdef Operation operation = Operation.__new__(Operation)
    self.scope.board.describe(&operation.access, use, site.key)
    cover_bytes(&operation.access, low, high)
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
    operation.is_careful = site.uses <= FIRST_USES or site.uses & (site.uses - 1) == 0
    operation.is_intended = is_intended
    access.element_size = 1  # the arrays' atomics all go together, whatever types stand for their dtype
    if self.scope.is_window:
        access.epoch = enter_epoch(self, site, transfer)
        if access.use >= ATOMIC_READ:
            access.type = 0 if transfer.operator.op >= OP_REPLACE else transfer.operator.type  # those only move bits
            access.index, access.element_size = transfer.operator.index, element_size(transfer.operator)
    cdef bint reuses = is_guarded and report_reuse(self.scope.board, &transfer.source, &transfer.result, site)
    if is_guarded and operation.is_careful and not (is_intended or access.use == ATOMIC_READ):
        if self.ledger.is_quiet(&access.moment):
            operation.before = read_target(self, &transfer.target)
    if is_guarded and writes(access) and transfer.target.shape == NULL and not is_intended:
        access.is_hashed = operation.is_careful or (is_mapped(self) and transfer.target.bytes <= MOST_HASHED)
    operation.take(transfer, is_guarded)
    if reuses:  # its origin will change, but that is the same race
        operation.origin.bytes = 0
    keep(self, operation)
    if not is_guarded or len(self.held) >= MOST_HELD or held_bytes > MOST_HELD_BYTES:
        take_effect(self, False)
    elif operation.completion is not None and is_mapped(self) and not operation.is_careful:
        take_effect(self, operation.completion.local)
    elif operation.completion is not None:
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
    poke(&held_bytes, held_bytes + operation.size())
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
                report_buffer(checker, earlier, "a result buffer is reused", "reuses its buffer", site)
                return True
    if may_find_poison and is_surely_poison(source):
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


cdef int report_buffer(Checker self, Operation operation, str fault, str verb, Site site) except -1:
    global may_find_poison
    may_find_poison = False
    self.scope.board.races.buffer(fault, self.rank, operation.access, verb, site.key)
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


cdef bytes read_if_possible(Checker self, Operation operation):
    try:
        return read_target(self, &operation.transfer.target)
    except MPI.Exception:  # the operation itself fails too
        operation.access.is_hashed, operation.before = False, None
        return b""


cdef inline unsigned int hash_target(Checker self, Operation operation) except? 0:
    if is_mapped(self):
        return hash_of(<char *>(operation.access.low + self.peer.target.shift), operation.access.length)
    cdef bytes found = read_if_possible(self, operation)
    return hash_of(found, len(found))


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


cdef struct Links:
    # How the operations of one flush may synchronise.
    bint writes, sets_flag, writes_atomically, fetches, polls
    int words  # that its atomic accesses touch; MOST_JOINED stands for more than a few
    i64[MOST_JOINED] slots


cdef int take_effect(Checker self, bint local) except -1:
    """With the guard. After an interrupt, this may be called again."""
    cdef list due = due_at_origin(self) if local else self.held
    cdef Operation operation
    cdef Links links
    cdef i64 position = -1
    self.is_busy = True
    try:
        if due:
            list_all(self, due, &links)
            position = announce(self, &links)
            look_at_target(self, due)
            for operation in due:
                apply(self, operation)
            if not is_mapped(self) or self.scope.domain.has_own_atomics:
                complete_transfers(&self.peer.target, False, True)  # the target's counts stay, as it `holds_back`
            learn(self, due, &links)
    finally:
        try:
            if position >= 0:
                self.ledger.fill(position, self.accesses)
        finally:
            self.is_busy = False
            drop_done(self)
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


cdef int list_all(Checker self, list due, Links *links) except -1:
    cdef Operation operation
    cdef const Access *access
    cdef i64 index
    links.writes = links.sets_flag = links.writes_atomically = links.fetches = links.polls = links.words = 0
    self.accesses.count = 0
    for operation in due:
        access, operation.listed = &operation.access, self.accesses.count
        if writes(access):
            links.writes = True
            links.sets_flag |= operation.transfer.target.bytes <= LONGEST_FLAG and access.epoch == PASSIVE
            links.writes_atomically |= access.use == ATOMIC_WRITE or operation.is_intended
        if operation.transfer.result.bytes:
            links.fetches |= access.use != READ or operation.is_intended
            links.polls |= access.use == ATOMIC_READ or operation.is_intended
        if operation.is_intended or not list_accesses(self, operation):
            links.words = MOST_JOINED
            if writes(access):
                self.accesses.extend(1)[0] = access[0]
                self.accesses.items[self.accesses.count - 1].use = UNSEEN_WRITE
        elif is_atomic(access):
            if self.accesses.count == operation.listed:
                add_words(links, access)
            for index in range(operation.listed, self.accesses.count):
                add_words(links, &self.accesses.items[index])
    return 0


cdef bint list_accesses(Checker self, Operation operation) except -1:
    """False if it has too many blocks to list them all. A read that only repeats the last needs no entry."""
    cdef Access *access = &operation.access
    cdef i64 most = min(CAPACITY // 4 if operation.is_careful else MOST_RUNS, CAPACITY // 2 - self.accesses.count)
    cdef i64 *last = self.last_poll
    if operation.transfer.target.shape:
        return self.accesses.add_blocks(access, &operation.transfer.target, max(most, 0))
    if access.use == ATOMIC_READ:
        if last[0] == access.site and last[1] == access.low and last[2] == order.events:
            return True
        last[0], last[1], last[2] = access.site, access.low, order.events
    self.accesses.extend(1)[0] = access[0]
    return True


cdef inline void add_words(Links *links, const Access *access) noexcept:
    cdef i64 word
    if links.words + (access.high - access.low) // 8 > MOST_JOINED // 2:
        links.words = MOST_JOINED
        return
    for word in range(access.low >> 3, (access.high + 7) >> 3):
        links.slots[links.words] = slot_for(0, word)
        links.words += 1


cdef i64 announce(Checker self, const Links *links) except -2:
    """Stamp the accesses, release, and return their position in the ledger; or -1 if there are none.

    Whoever sees an atomic write knows that it is complete, but not that the other operations of its flush are.
    """
    cdef Ledger ledger = self.ledger
    cdef Access *access
    cdef i64 index
    cdef int atomic_stamp = 0
    if links.sets_flag:
        ledger.release(FLAGS, &order.clock)
    if links.writes_atomically:
        atomic_stamp = order.tick()
        if links.words == MOST_JOINED:
            ledger.release(WIDE, &order.clock)
        for index in range(links.words % MOST_JOINED):
            ledger.release(links.slots[index], &order.clock)
    cdef int stamp = order.tick()
    if links.writes:
        ledger.release(WRITTEN, &order.clock)
    for index in range(self.accesses.count):
        access = &self.accesses.items[index]
        access.stamp = atomic_stamp if access.use == ATOMIC_WRITE else stamp
        access.ended, access.is_hashed = order.operations, False
    return ledger.reserve(self.accesses.count) if self.accesses.count else -1


cdef int look_at_target(Checker self, list due) except -1:
    """Between `announce` and the effects. Bytes that change with no entry in the ledger have been stored to."""
    cdef Operation operation
    for operation in due:
        if operation.before is not None and read_if_possible(self, operation) != operation.before:
            if operation.before is not None and self.ledger.length() == operation.access.moment + self.accesses.count:
                self.scope.board.races.store(self.rank, operation.access, current_site().key)
        if operation.access.is_hashed:
            self.accesses.items[operation.listed].before = hash_target(self, operation)
    return 0


cdef int learn(Checker self, list due, Links *links) except -1:
    """After the effects."""
    cdef Operation operation
    cdef int count = links.words % MOST_JOINED
    for operation in due:
        if operation.access.is_hashed:
            self.accesses.items[operation.listed].after = hash_target(self, operation)
            self.accesses.items[operation.listed].is_hashed = operation.access.is_hashed
    if not links.fetches:
        return 0
    links.slots[count] = WRITTEN if links.words == MOST_JOINED else WIDE
    links.slots[count + 1] = CURRENT  # the target may have stored a flag
    self.ledger.acquire(links.slots, count + 1 + links.polls, &order.clock)
    order.tick()
    return 0


cdef int release_origin(Checker self, Operation operation) except -1:
    if operation.origin.bytes and differs(&operation.origin, 0, operation.source):
        report_buffer(self, operation, "an origin buffer is changed", "completes that", current_site())
    operation.origin.bytes = 0
    return 0


cdef int apply(Checker self, Operation operation) except -1:
    global may_find_poison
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
        may_find_poison = False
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
