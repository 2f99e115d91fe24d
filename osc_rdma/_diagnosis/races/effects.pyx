"""How one origin's operations on one target *take effect*.

They are stamped, release what others may learn through them, move their bytes, acquire what they may have learnt, and
go into the target's ledger.

A write is *hashed*: its entry tells what it found and what it left, so that the target can find a store to the same
bytes. A careful one fetches what it replaces, since a read of its own would leave a round trip for a store to hide in.
"""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.ref cimport PyObject

from osc_rdma._core.flush cimport complete_transfers
from osc_rdma._core.submit cimport start_unobserved
from osc_rdma._datatypes.layout cimport OP_REPLACE, OP_SUM, Operator, contiguous
from osc_rdma._datatypes.reduction cimport Operands, element_size, operate_block
from osc_rdma._diagnosis.races cimport order
from osc_rdma._diagnosis.races.accesses cimport (
    ATOMIC_READ, ATOMIC_WRITE, MANY_BLOCKS, PASSIVE, READ, UNSEEN_WRITE, Access, is_atomic, miss, writes,
)
from osc_rdma._diagnosis.races.ledger cimport CAPACITY, CURRENT, FLAGS, MOST_JOINED, WIDE, WRITTEN, slot_for
from osc_rdma._diagnosis.races.operation cimport bytes_at, expect_stray_poison
from osc_rdma._diagnosis.races.stores cimport hash_of
from osc_rdma._diagnosis.sites cimport current_site
from osc_rdma._transports.endpoint cimport Completion, new_completion
from osc_rdma._transports.transfer cimport ACCUMULATE, GET, MAPPED, PUT, Transfer, describe_bytes

from mpi4py import MPI

cdef extern from "osc_rdma/_datatypes/kernels.h":
    enum: TYPE_u1

cdef enum:
    MOST_RUNS = 256   # of an operation that is not careful
    MOST_HASHED = 64  # bytes of mapped memory, likewise


cdef struct Links:
    # How the operations of one flush may synchronise.
    bint writes, sets_flag, writes_atomically, fetches, polls
    int words  # that its atomic accesses touch; MOST_JOINED stands for more than a few
    i64[MOST_JOINED] slots


@cython.final
cdef class Effects:
    """Its caller holds the checker's guard."""

    def __init__(self, Board board not None, Peer peer not None):
        self.board, self.peer, self.ledger, self.accesses = board, peer, board.ledger(peer.rank), Accesses()
        self.is_mapped = peer.target.memory == MAPPED

    cdef int prepare(self, Operation operation) except -1:
        """For one that has just begun, and whose buffers are guarded."""
        cdef Access *access = &operation.access
        cdef const Span *target = &operation.transfer.target
        if operation.is_intended or access.use == ATOMIC_READ:
            return 0
        if operation.is_careful and self.ledger.is_quiet(&access.moment):
            operation.before = self.read_target(target)
        if writes(access) and target.shape == NULL and self.peer.regions is None:
            access.is_hashed = operation.is_careful or (is_immediate(self) and target.bytes <= MOST_HASHED)
        return 0

    cdef int run(self, list due) except -1:
        """After an interrupt, this may be called again for those that are not done."""
        cdef Operation operation
        cdef Links links
        cdef i64 position = -1
        self.is_busy = True
        try:
            list_all(self, due, &links)
            position = announce(self, &links)
            look_at_target(self, due)
            for operation in due:
                apply(self, operation)
            if not is_immediate(self):
                complete_transfers(&self.peer.target, False, True)  # the target's counts stay, as it `holds_back`
            learn(self, due, &links)
        finally:
            try:
                if position >= 0:
                    self.ledger.fill(position, self.accesses)
            finally:
                self.is_busy = False
        return 0

    cdef bytes read_target(self, const Span *span):
        if self.is_mapped:
            return bytes_at(span, self.peer.target.shift)
        cdef bytes found = PyBytes_FromStringAndSize(NULL, span.bytes)
        cdef Transfer transfer
        cdef Completion completion = new_completion(True, self.board.domain)  # which also raises a refusal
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


cdef inline bint is_immediate(Effects self) noexcept:
    """Whether each transfer is complete once it has been started."""
    return self.is_mapped and not self.board.domain.has_own_atomics


cdef int list_all(Effects self, list due, Links *links) except -1:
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
        if operation.has_result:
            links.fetches |= access.use != READ or operation.is_intended
            links.polls |= access.use == ATOMIC_READ or operation.is_intended
        if operation.is_intended or not list_accesses(self, operation):
            if not operation.is_intended:
                miss(MANY_BLOCKS)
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


cdef bint list_accesses(Effects self, Operation operation) except -1:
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


cdef i64 announce(Effects self, const Links *links) except -2:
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


cdef bytes read_if_possible(Effects self, Operation operation):
    try:
        return self.read_target(&operation.transfer.target)
    except MPI.Exception:  # the operation itself fails too
        operation.access.is_hashed, operation.before = False, None
        return b""


cdef int look_at_target(Effects self, list due) except -1:
    """Between `announce` and the effects. Bytes that change with no entry in the ledger have been stored to."""
    cdef Operation operation
    for operation in due:
        if operation.before is not None and read_if_possible(self, operation) != operation.before:
            if operation.before is not None and self.ledger.length() == operation.access.moment + self.accesses.count:
                self.board.races.store(self.peer.rank, operation.access, current_site().key)
    return 0


cdef int apply(Effects self, Operation operation) except -1:
    cdef Access *access = &operation.access
    cdef Completion own = None
    operation.release_buffers(self.board.races, self.peer.rank)
    operation.is_done = True
    if operation.is_moved or not operation.transfer.target.bytes:  # or it is a hold
        return 0
    if access.is_hashed and operation.is_careful:
        make_fetch(operation)
    elif access.is_hashed:
        access.before = hash_in_place(self, access)
    if operation.completion is not None and self.peer.regions is not None:  # whose refusal is for that alone
        own = new_completion(False, self.board.domain)
        operation.transfer.completion = <PyObject *>own
    try:
        start_unobserved(self.peer, &operation.transfer)
        if own is not None:
            own.wait()
    except MPI.Exception as error:
        expect_stray_poison()
        access.is_hashed = False
        if operation.completion is not None:
            operation.completion.error = error
        elif self.peer.late_error is None:
            self.peer.late_error = error
    if access.is_hashed and not operation.is_careful:
        access.after = hash_in_place(self, access)
    return 0


cdef inline unsigned int hash_in_place(Effects self, const Access *access) noexcept:
    return hash_of(<char *>(access.low + self.peer.target.shift), access.length)


cdef int make_fetch(Operation operation) except -1:
    cdef Transfer *transfer = &operation.transfer
    if transfer.kind == PUT:
        transfer.kind, transfer.operator = ACCUMULATE, Operator(OP_REPLACE, TYPE_u1, 0)
    if not transfer.result.bytes:
        fetched = operation.result_owner = bytearray(transfer.target.bytes)
        contiguous(&transfer.result, <i64><char *>fetched, len(fetched), <PyObject *>fetched)
    return 0


cdef int hash_fetched(Effects self, Operation operation) except -1:
    """What it has left is computed, if that gives the same bits on any processor, and otherwise read."""
    cdef Operator how = operation.transfer.operator
    cdef bytearray data = bytearray(bytes_at(&operation.transfer.result, 0))
    cdef bytearray spare = bytearray(len(data) if operation.transfer.compare else 0)
    cdef Operands operands = Operands(operation.source, operation.transfer.compare, NULL)
    operation.access.before = hash_of(data, len(data))
    if how.op >= OP_REPLACE or (
        how.op == OP_SUM and element_size(how) <= 8 and not self.board.domain.has_own_atomics
    ):
        if spare:
            operands.result = spare
        operate_block(how, data, operands, len(data))
    else:
        data = bytearray(read_if_possible(self, operation))
    operation.access.after = hash_of(data, len(data))
    return 0


cdef int learn(Effects self, list due, Links *links) except -1:
    """After the effects."""
    cdef Operation operation
    cdef Access *entry
    cdef int count = links.words % MOST_JOINED
    for operation in due:
        if operation.access.is_hashed:
            if operation.is_careful:
                hash_fetched(self, operation)
            entry = &self.accesses.items[operation.listed]
            entry.before, entry.after = operation.access.before, operation.access.after
            entry.is_hashed = operation.access.is_hashed
    if not links.fetches:
        return 0
    links.slots[count] = WRITTEN if links.words == MOST_JOINED else WIDE
    links.slots[count + 1] = CURRENT  # the target may have stored a flag
    self.ledger.acquire(links.slots, count + 1 + links.polls, &order.clock)
    order.tick()
    return 0
