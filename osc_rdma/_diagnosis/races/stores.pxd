from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy

from osc_rdma._diagnosis.races.accesses cimport Access
from osc_rdma._diagnosis.races.ledger cimport Ledger
from osc_rdma._system.atomics cimport i64


cdef class Snapshot:
    cdef Ledger ledger
    cdef const char *memory
    cdef i64 size
    cdef bytes copy    # or None
    cdef i64 position  # the ledger's length when that was made
    cdef i64 credit    # bytes
    cdef i64 paid      # the time up to which that has been earned
    cdef bint is_busy

    cdef bint is_due(self, bint is_careful) noexcept
    cdef int renew(self, const Access *stores) except -1


cdef inline uint32_t hash_of(const char *data, i64 size) noexcept:
    cdef uint64_t value = 0, word
    cdef i64 at
    for at in range(0, size, 8):
        word = 0
        memcpy(&word, data + at, 8) if size - at >= 8 else memcpy(&word, data + at, size - at)
        value = (value ^ value >> 32 ^ word) * <uint64_t>0x9e3779b97f4a7c15ULL
    return value >> 32
