from libc.stdint cimport uint64_t

from osc_rdma._core.domain cimport Domain
from osc_rdma._core.sync.remote_counters cimport RemoteCounters
from osc_rdma._core.target cimport Peer
from osc_rdma._diagnosis.races.accesses cimport Accesses, Clock
from osc_rdma._system.atomics cimport i64

cdef enum:
    CAPACITY = 32768  # accesses
    SLOTS = 4096
    MOST_JOINED = 16  # slots at a time

cdef enum Slot:
    # What has released into each. All further slots are found by hashing.
    HEARD    # a rank that may have told anybody, in a way that can't be followed
    FLAGS    # small writes, each with what came before it, since their target may be polling its memory
    WRITTEN  # all writes
    WIDE     # accumulates on more than a few words
    CURRENT  # the ledger's own rank, all the time
    CHECKED  # no clock: how many accesses that rank has made, and its blind spots
    POSTED, COMPLETED
    EXPOSURES  # no clock: how many epochs `Post` has begun
    SHARED_UNLOCKS, EXCLUSIVE_UNLOCKS  # of this rank's lock
    ALL_UNLOCKS, ANY_UNLOCKS           # at rank 0: of `Lock_all`, and of any exclusive lock
    CALLS    # of a dict or a task pool
    HASHED


cdef class Ledger:
    cdef Domain domain
    cdef Peer peer
    cdef RemoteCounters words
    cdef char *memory  # null unless it is mapped or this rank's own
    cdef bint is_mapped
    cdef object races
    cdef i64 reviewed  # its length when this rank last reviewed it

    cdef i64 length(self) except -1
    cdef bint is_quiet(self, i64 *length) except -1
    cdef i64 reserve(self, i64 count) except -1
    cdef int fill(self, i64 position, Accesses accesses) except -1
    cdef Accesses entries(self, i64 first, i64 end)
    cdef int review(self) except -1
    cdef int release(self, i64 slot, const Clock *clock) except -1
    cdef int settle(self) except -1
    cdef int acquire(self, const i64 *slots, int count, Clock *clock) except -1
    cdef i64 unchecked_post(self) except -1
    cdef int set_unchecked_post(self, i64 site) except -1


cdef inline i64 slot_for(i64 key, i64 turn) noexcept:
    """The turns of one key take different slots."""
    return HASHED + ((<uint64_t>key * <uint64_t>0x9e3779b97f4a7c15ULL >> 32) + turn) % (SLOTS - HASHED)


cdef inline Clock *clocks_at(char *memory, i64 slot) noexcept:
    """A slot has two. The processor's bare atomics change the first, and accumulates the second."""
    return <Clock *>memory + 2 * slot
