"""A rank's ledger for one domain: slots for clocks, and a ring of the accesses that have been made to its memory.

A *slot* stands for something that ranks synchronise by. To *release* raises it to the rank's clock, and to *acquire*
raises the clock to it. Times only rise, so if two things share a slot, that can hide a race but never feign one.

An origin reserves its places in the ring before its operations take effect, and fills them afterwards. Whoever fills
half of the ring *reviews* all of it for races; and so does its own rank, now and then and at the end.

The ledgers are the memory of a second domain. Two words of its control block count the accesses that have been
`entered`, and those that have been `applied` too.
"""

cimport cython
from cpython.ref cimport PyObject
from libc.stdint cimport int32_t
from libc.string cimport memcpy

from osc_rdma._core.domain cimport peer_of
from osc_rdma._core.flush cimport flush
from osc_rdma._core.submit cimport start_transfer
from osc_rdma._core.sync.remote_counters cimport begin_add, fetch_add, layout, offset_of, read, signal
from osc_rdma._datatypes.layout cimport OP_SWAP_IF_EQUAL, TYPE_i8, Operator, contiguous
from osc_rdma._diagnosis.races.accesses cimport FAR_APART, LANES, Access, join, miss
from osc_rdma._system.atomics cimport fence_acquire
from osc_rdma._transports.endpoint cimport Atomic
from osc_rdma._transports.transfer cimport ACCUMULATE, GET, MAPPED, PUT, Kind, Transfer, describe_bytes

import functools

cdef extern from "osc_rdma/_datatypes/kernels.h":
    enum: OP_MAX, TYPE_i4
    int32_t compare_swap "__sync_val_compare_and_swap"(int32_t *word, int32_t expected, int32_t value)

cdef enum:
    NAMES = 512  # words after the ring, for the races that have been reported

cdef i64 ENTERED = offset_of(&layout().entered), APPLIED = offset_of(&layout().applied)
cdef i64 POST_SITE = offset_of(&layout().posted)
cdef i64 RING = 2 * SLOTS * sizeof(Clock), REPORTED = RING + CAPACITY * sizeof(Access)  # offsets

SIZE = REPORTED + NAMES * sizeof(i64)  # bytes of a ledger


cdef inline i64 seal_of(const Access *access) noexcept:
    """It tells an entry from one of another lap, and from one that is half written."""
    cdef uint64_t word, total = 0, seal = 1
    cdef size_t index
    for index in range(sizeof(Access) // sizeof(word)):
        memcpy(&word, <uint64_t *>access + index, sizeof(word))
        total += word
        seal += total
    return seal


@cython.final
cdef class Ledger:
    def __init__(self, Domain ledgers not None, int rank, races):
        self.domain, self.peer, self.races = ledgers, peer_of(ledgers, rank), races
        self.words, self.is_mapped = self.peer.control, self.peer.target.memory == MAPPED
        if rank == ledgers.rank:
            self.memory = <char *><i64>ledgers.memory.view.address
        elif self.is_mapped:
            self.memory = <char *>self.peer.target.shift

    cdef i64 length(self) except -1:
        require_open(self)
        return read(self.words, ENTERED)

    cdef bint is_quiet(self, i64 *length) except -1:
        """Whether all that is entered has been applied. Then only what is entered from `length` on changes memory."""
        require_open(self)
        cdef i64 applied = read(self.words, APPLIED)
        length[0] = self.length()
        return applied == length[0]

    cdef i64 reserve(self, i64 count) except -1:
        """Return the first position, and `settle`. `fill` must follow."""
        require_open(self)
        if self.words.mapped:
            self.settle()
            return fetch_add(self.words, ENTERED, count)
        cdef Atomic first = begin_add(self.words, ENTERED, count)
        self.settle()
        return self.words.endpoint.finish(first)

    cdef int fill(self, i64 position, Accesses accesses) except -1:
        cdef i64 index, count = accesses.count
        cdef bytearray packed = None if self.is_mapped else bytearray(count * sizeof(Access))
        cdef Access *entry
        require_open(self)
        for index in range(count):
            if packed is None:
                entry = <Access *>(self.memory + RING) + (position + index) % CAPACITY
            else:
                entry = <Access *><char *>packed + index
            accesses.items[index].position = position + index
            entry[0] = accesses.items[index]
            entry.position = seal_of(&accesses.items[index])
        if packed is not None:
            move_entries(self, PUT, position, count, packed)
        signal(self.words, APPLIED, count)
        return self.review() if position % (CAPACITY // 2) + count >= CAPACITY // 2 else 0

    cdef Accesses entries(self, i64 first, i64 end):
        """Without those that have been overwritten, or are not yet written."""
        cdef Accesses found = Accesses.__new__(Accesses)
        cdef bytearray packed = None
        cdef i64 position, seal
        first = max(first, end - CAPACITY)
        require_open(self)
        if first < end and self.memory == NULL:
            packed = bytearray((end - first) * sizeof(Access))
            move_entries(self, GET, first, end - first, packed)
        cdef Access *entry = found.extend(end - first)
        for position in range(first, end):
            if packed is None:
                entry[0] = (<Access *>(self.memory + RING))[position % CAPACITY]
            else:
                entry[0] = (<Access *><char *>packed)[position - first]
            seal, entry.position = entry.position, position
            entry += seal == seal_of(entry)
        found.count = entry - found.items
        return found

    cdef int review(self) except -1:
        cdef i64 end
        cdef bint is_whole = self.is_quiet(&end)
        if end > CAPACITY:
            miss(FAR_APART)
        if end > self.reviewed:
            self.entries(0, end).find_conflicts(functools.partial(self.races.conflict, self.peer.rank))
            self.reviewed = end if is_whole else self.reviewed
        return 0

    cdef int release(self, i64 slot, const Clock *clock) except -1:
        """`settle` must follow."""
        cdef int32_t *times
        cdef int32_t seen, lane
        cdef Transfer transfer
        require_open(self)
        if self.is_mapped:
            times = clocks_at(self.memory, slot).times
            for lane in range(LANES):
                seen = times[lane]
                while seen < clock.times[lane] and compare_swap(&times[lane], seen, clock.times[lane]) != seen:
                    seen = times[lane]
            return 0
        copy = (<char *>clock)[:sizeof(Clock)]
        describe_bytes(&transfer, PUT, (2 * slot + 1) * sizeof(Clock), <i64><char *>copy, len(copy), <PyObject *>copy)
        transfer.kind, transfer.operator = ACCUMULATE, Operator(OP_MAX, TYPE_i4, 0)
        return start_transfer(self.peer, &transfer)

    cdef int settle(self) except -1:
        return 0 if self.is_mapped else flush(&self.peer.target, False, True)

    cdef int acquire(self, const i64 *slots, int count, Clock *clock) except -1:
        cdef i64 index, size = 2 * sizeof(Clock)
        cdef bytearray found = None if self.memory else bytearray(count * size)
        cdef Transfer transfer
        cdef Clock *pair
        require_open(self)
        fence_acquire()  # after whatever has shown that the release has been made
        if found is not None:
            for index in range(count):
                describe_bytes(&transfer, GET, slots[index] * size, <i64><char *>found + index * size, size,
                               <PyObject *>found)
                start_transfer(self.peer, &transfer)
            self.settle()
        for index in range(count):
            pair = clocks_at(self.memory, slots[index]) if found is None else clocks_at(found, index)
            join(clock, pair)
            join(clock, pair + 1)
        return 0

    cdef i64 unchecked_post(self) except -1:
        """The site of the rank's last `Post` if that had MODE_NOCHECK, or 0."""
        return read(self.words, POST_SITE)

    cdef int set_unchecked_post(self, i64 site) except -1:
        fetch_add(self.words, POST_SITE, site - self.unchecked_post())
        return 0


cdef inline int require_open(Ledger self) except -1:
    return 0 if self.domain.closed is None else self.domain.require_open()


cdef int move_entries(Ledger self, Kind kind, i64 position, i64 count, bytearray packed) except -1:
    cdef Transfer transfer
    cdef i64 done = 0, place, part
    while done < count:
        place = (position + done) % CAPACITY
        part = min(count - done, CAPACITY - place)
        describe_bytes(&transfer, kind, RING + place * sizeof(Access), <i64><char *>packed + done * sizeof(Access),
                       part * sizeof(Access), <PyObject *>packed)
        start_transfer(self.peer, &transfer)
        done += part
    return self.settle()


def is_first_to_report(Domain ledgers not None, i64 name):
    """Ranks that find the same race agree at rank 0 on who reports it. `name` is positive."""
    ledgers.require_open()
    cdef Peer first = peer_of(ledgers, 0)
    cdef bytearray held = bytearray(3 * sizeof(i64))
    cdef i64 *words = <i64 *><char *>held  # the name, the zero that it replaces, and what was there
    cdef Transfer transfer
    cdef i64 step
    words[0] = name
    for step in range(NAMES):
        describe_bytes(&transfer, GET, REPORTED + (name + step) % NAMES * sizeof(i64),
                       <i64>&words[2], sizeof(i64), <PyObject *>held)
        contiguous(&transfer.source, <i64>&words[0], sizeof(i64), <PyObject *>held)
        transfer.kind, transfer.operator = ACCUMULATE, Operator(OP_SWAP_IF_EQUAL, TYPE_i8, 0)
        transfer.compare = <char *>&words[1]
        start_transfer(first, &transfer)
        flush(&first.target, False, True)
        if words[2] == 0 or words[2] == name:
            return words[2] == 0
    return True
