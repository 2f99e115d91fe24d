"""Find a rank's stores to its own memory, by comparing that with a copy from its last synchronisation.

A byte that has changed, and that no entry of the ledger has written, was stored to. Where just one entry has written,
its hashes tell whether it found the bytes of the copy, and left those that are there now.

Copies are paid for from a credit. That lasts for the first synchronisations, and for the first of each line. A program
earns more while it computes, so only a loop that does little but synchronise runs out.
"""

cimport cython
from libc.stdint cimport uint8_t
from libc.string cimport memchr, memcmp

from osc_rdma._diagnosis.races.accesses cimport (
    SKIPPED_STORES, UNWATCHED_STORES, Accesses, are_ordered, cover_bytes, miss, writes,
)
from osc_rdma._system.atomics cimport fence, now
from osc_rdma._system.wait cimport ANYONE, Waiter, begin, pause

cdef enum:  # bytes
    LARGEST = 33554432
    MOST_COPIED = 134217728  # of this process
    FIRST_CREDIT = 268435456
    EARNED = 512     # by a synchronisation; and a byte for each nanosecond of a longer pause than SHORT_PAUSE
    OVERHEAD = 65536  # what a copy costs besides its size
    CHUNK = 1024

cdef enum:
    ATTEMPTS = 8  # to copy while no operation takes effect
    MOST_FOUND = 256  # accesses for one copy
    SHORT_PAUSE = 50_000  # nanoseconds
    PATIENCE = 500_000_000  # nanoseconds, with an origin amid an operation. It may only have lost its processor

cdef i64 copied = 0


@cython.final
cdef class Snapshot:
    def __init__(self, Ledger own not None, i64 address, i64 size):
        global copied
        self.ledger, self.memory, self.credit = own, <char *>address, FIRST_CREDIT
        self.size = size if size <= min(<i64>LARGEST, MOST_COPIED - copied) else 0
        copied += self.size
        if not self.size:
            miss(UNWATCHED_STORES)

    def __dealloc__(self):
        global copied
        copied -= self.size

    cdef bint is_due(self, bint is_careful) noexcept:
        cdef i64 time = now(), enough = 2 * (self.size + OVERHEAD)  # for both ends of an interval
        if not self.size or self.is_busy:
            return False
        self.credit = min(self.credit + EARNED + max(time - self.paid - SHORT_PAUSE, 0), <i64>FIRST_CREDIT)
        self.credit, self.paid = max(self.credit, enough) if is_careful else self.credit, time
        return self.copy is not None or self.credit >= enough

    cdef int renew(self, const Access *stores) except -1:
        """`stores` is the model for those since the last copy; or null, if they are not to be judged."""
        cdef bytes old = self.copy, fresh
        cdef i64 first = self.position
        self.copy, self.is_busy = None, True
        try:
            fresh = quiet_copy(self)
            if fresh is not None and old is not None and stores:
                compare(self, old, fresh, first, stores)
        finally:
            self.is_busy, self.paid = False, now()
        self.copy = fresh if self.credit >= self.size + OVERHEAD else None
        if self.copy is None:
            miss(SKIPPED_STORES)
        return 0


cdef bytes quiet_copy(Snapshot self):
    """One that has just the effects of the entries before `position`; or None."""
    cdef i64 length, deadline = now() + PATIENCE
    cdef Waiter waiter
    for _ in range(ATTEMPTS):
        self.credit -= self.size + OVERHEAD
        if self.ledger.is_quiet(&self.position):
            copy = self.memory[:self.size]
            fence()
            if self.ledger.length() == self.position:
                return copy
        begin(&waiter, NULL)
        while not self.ledger.is_quiet(&length) and length == self.position and now() < deadline:
            pause(&waiter, self.ledger.domain.team, ANYONE)
    return None


cdef int compare(Snapshot self, const char *old, const char *fresh, i64 first, const Access *stores) except -1:
    cdef Accesses entries = self.ledger.entries(first, self.position), found = Accesses.__new__(Accesses)
    cdef bytearray writers = count_writers(entries, self.size) if entries.count == self.position - first else None
    cdef const Access *access
    cdef i64 index, size
    if writers is None:
        miss(SKIPPED_STORES)
        return 0
    for index in range(entries.count):
        access, size = &entries.items[index], entries.items[index].length
        if not access.is_hashed or access.rank == stores.rank or access.high > self.size or are_ordered(access, stores):
            continue
        if memchr(<char *>writers + access.low, 2, size):
            continue
        if access.before != hash_of(old + access.low, size) or access.after != hash_of(fresh + access.low, size):
            self.ledger.races.conflict(stores.rank, access[0], stores[0], access.low, access.high, False)
    list_changes(found, stores, old, fresh, <uint8_t *><char *>writers, self.size)
    return found.count and self.ledger.fill(self.ledger.reserve(found.count), found)


cdef bytearray count_writers(Accesses entries, i64 size):
    """For each byte, 0, 1, or 2 for more. None if that would take much longer than a copy."""
    cdef bytearray writers = bytearray(size)
    cdef uint8_t *counts = <uint8_t *><char *>writers
    cdef const Access *access
    cdef i64 index, start, at, work = 4 * (size + OVERHEAD)
    for index in range(entries.count):
        access = &entries.items[index]
        start = access.low if writes(access) else size
        while start < min(access.high, size):
            for at in range(start, min(start + access.length, size)):
                counts[at] += counts[at] < 2
            start, work = start + access.stride, work - access.length
        if work < 0:
            return None
    return writers


cdef int list_changes(Accesses found, const Access *model, const char *old, const char *fresh, const uint8_t *writers,
                      i64 size) except -1:
    cdef Access *last = NULL
    cdef i64 at = 0, start, step
    while at < size and found.count < MOST_FOUND:
        if at % CHUNK == 0 and not memcmp(old + at, fresh + at, min(<i64>CHUNK, size - at)):
            at += CHUNK
            continue
        start = at
        while at < size and old[at] != fresh[at] and not writers[at]:
            at += 1
        if at == start:
            at += 1
            continue
        step = at - last.high if last else 0
        if last and at - start == last.length and (last.stride == step or last.stride == last.length):
            last.high, last.stride = at, step  # the same bytes of element after element
        else:
            last = found.extend(1)
            last[0] = model[0]
            cover_bytes(last, start, at)
    return 0
