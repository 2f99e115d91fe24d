"""A rank's ledger for one window: a ring of the accesses that origins have made there, in the order of their effects.

An origin notes the ledger's length when it begins an operation, and enters the operation just before it takes effect.
Whatever was entered in between was unfinished at the same time. That holds however the program synchronises: a rank
that has learnt of an operation's effect, by any means, can only find it entered.

The ledgers of a window are the memory of a second domain. Two words of its control block count the accesses that have
been `entered`, and those that have been `applied` too.
"""

cimport cython
from cpython.ref cimport PyObject
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from osc_rdma._core.domain cimport peer_of
from osc_rdma._core.flush cimport flush
from osc_rdma._core.submit cimport start_transfer
from osc_rdma._core.sync.remote_counters cimport begin_add, fetch_add, layout, offset_of, read, signal
from osc_rdma._datatypes.layout cimport OP_SWAP_IF_EQUAL, TYPE_i8, Operator, contiguous
from osc_rdma._diagnosis.races.accesses cimport Access
from osc_rdma._system.atomics cimport now
from osc_rdma._system.wait cimport ANYONE, Waiter, begin, pause
from osc_rdma._transports.transfer cimport ACCUMULATE, GET, MAPPED, PUT, Kind, Transfer, describe_bytes

cdef enum:
    NAMES = 512  # words after the ring, for the races that have been reported
    # Nanoseconds, with an origin that has taken places and not yet filled them. It may only have lost its processor.
    PATIENCE = 1_000_000_000

cdef i64 ENTERED = offset_of(&layout().entered), APPLIED = offset_of(&layout().applied)
cdef i64 POSTED = offset_of(&layout().posted)

SIZE = CAPACITY * sizeof(Access) + NAMES * sizeof(i64)  # bytes of a ledger


cdef inline i64 seal_of(const Access *access, i64 position) noexcept:
    """It tells an entry from one of another lap, and from one that is half written."""
    cdef uint64_t[8] words
    cdef uint64_t seal = position + 1
    cdef int index
    memcpy(words, access, sizeof(words))
    for index in range(8):
        seal += words[index] * (<uint64_t>0x9e3779b97f4a7c15ULL + 2 * index)
    return seal


@cython.final
cdef class Ledger:
    def __init__(self, Domain ledgers not None, int rank):
        self.domain, self.peer = ledgers, peer_of(ledgers, rank)
        self.words = self.peer.control

    cdef i64 length(self) except -1:
        return read(self.words, ENTERED)

    cdef Atomic begin_length(self):
        """A length that is read late can only hide a race."""
        return begin_add(self.words, ENTERED, 0)

    cdef bint is_quiet(self, i64 *length) except -1:
        """Whether all that is entered has been applied. Then only what is entered from `length` on changes memory."""
        cdef i64 applied = read(self.words, APPLIED)
        length[0] = read(self.words, ENTERED)
        return applied == length[0]

    cdef i64 enter(self, Accesses accesses) except -1:
        """Return the position of the first. `confirm` must follow."""
        cdef i64 position = fetch_add(self.words, ENTERED, accesses.count), index
        cdef bytearray packed = None
        cdef Access *entry
        if self.peer.target.memory != MAPPED:
            packed = bytearray(accesses.count * sizeof(Access))
        for index in range(accesses.count):
            if packed is None:
                entry = <Access *>self.peer.target.shift + (position + index) % CAPACITY
            else:
                entry = <Access *><char *>packed + index
            entry[0] = accesses.items[index]
            entry.moment = seal_of(&accesses.items[index], position + index)
        if packed is not None:
            move_entries(self, PUT, position, accesses.count, packed)
        return position

    cdef int confirm(self, i64 count) except -1:
        flush(&self.peer.target, False, True)  # the entries, which have travelled beside the operations
        return signal(self.words, APPLIED, count)

    cdef bint add_entries(self, i64 first, i64 end, Accesses accesses, bint is_patient) except -1:
        """Add the entries from position `first` on. False if some are missing: overwritten, or not yet written."""
        cdef i64 next = max(first, end - CAPACITY), deadline = 0
        cdef bint is_whole = next == first
        cdef Waiter waiter
        begin(&waiter, NULL)
        while (next := read_sealed(self, next, end, accesses, skips=not is_patient)) < end:
            deadline = deadline or now() + PATIENCE
            is_patient = now() < deadline and self.length() - next <= CAPACITY
            is_whole &= is_patient
            pause(&waiter, self.domain.team, ANYONE)
        return is_whole and is_patient

    cdef i64 unchecked_post(self) except -1:
        """The site of the rank's last `Post` if that had MODE_NOCHECK, or 0."""
        return read(self.words, POSTED)

    cdef int set_unchecked_post(self, i64 site) except -1:
        fetch_add(self.words, POSTED, site - self.unchecked_post())
        return 0


cdef int move_entries(Ledger self, Kind kind, i64 position, i64 count, bytearray packed) except -1:
    cdef Transfer transfer
    cdef i64 done = 0, place, part
    while done < count:
        place = (position + done) % CAPACITY
        part = min(count - done, CAPACITY - place)
        describe_bytes(&transfer, kind, place * sizeof(Access), <i64><char *>packed + done * sizeof(Access),
                       part * sizeof(Access), <PyObject *>packed)
        start_transfer(self.peer, &transfer)
        done += part
    return 0


cdef i64 read_sealed(Ledger self, i64 first, i64 end, Accesses accesses, bint skips) except -1:
    """Return the position of the first entry whose seal is wrong, unless it `skips` those."""
    cdef bytearray packed = None
    cdef Access entry
    cdef i64 position
    if first < end and self.peer.target.memory != MAPPED:
        packed = bytearray((end - first) * sizeof(Access))
        move_entries(self, GET, first, end - first, packed)
        flush(&self.peer.target, False, True)
    for position in range(first, end):
        if packed is None:
            entry = (<Access *>self.peer.target.shift)[position % CAPACITY]
        else:
            entry = (<Access *><char *>packed)[position - first]
        if entry.moment == seal_of(&entry, position):
            entry.is_own, entry.moment = False, position
            accesses.extend(1)[0] = entry
        elif not skips:
            return position
    return end


def is_first_to_report(Domain ledgers not None, i64 name):
    """Ranks that find the same race agree at rank 0 on who reports it. `name` is positive."""
    cdef Peer first = peer_of(ledgers, 0)
    cdef bytearray held = bytearray(3 * sizeof(i64))
    cdef i64 *words = <i64 *><char *>held  # the name, the zero that it replaces, and what was there
    cdef Transfer transfer
    cdef i64 step
    words[0] = name
    for step in range(NAMES):
        describe_bytes(&transfer, GET, CAPACITY * sizeof(Access) + (name + step) % NAMES * sizeof(i64),
                       <i64>&words[2], sizeof(i64), <PyObject *>held)
        contiguous(&transfer.source, <i64>&words[0], sizeof(i64), <PyObject *>held)
        transfer.kind, transfer.operator = ACCUMULATE, Operator(OP_SWAP_IF_EQUAL, TYPE_i8, 0)
        transfer.compare = <char *>&words[1]
        start_transfer(first, &transfer)
        flush(&first.target, False, True)
        if words[2] == 0 or words[2] == name:
            return words[2] == 0
    return True
