from libc.stdint cimport uint64_t

from osc_rdma._memory.table_format cimport Bytes, Record
from osc_rdma._system.atomics cimport i64

cdef extern from * nogil:
    """
    static inline uint64_t osc_fold(uint64_t a, uint64_t b) {
        unsigned __int128 product = (unsigned __int128)a * b;
        return (uint64_t)product ^ (uint64_t)(product >> 64);
    }
    """
    uint64_t fold "osc_fold"(uint64_t a, uint64_t b)

cdef enum:  # kinds of key
    INTEGER
    UNSIGNED  # from 2**63 on
    TEXT
    BYTES
    MARSHALLED


cdef class Keys:
    cdef uint64_t[3] seeds
    cdef readonly object dtype
    cdef int kind       # with a dtype: keys of this kind are sure to fit,
    cdef i64 low, high  # if their values, or else their bytes, are within these

    cdef Record *append(self, Bytes *to, key, i64 value_size, bint is_stored) except NULL
    cdef Record *append_integer(self, Bytes *to, i64 key, bint is_unsigned, i64 value_size) except NULL


cdef object key_of(const Record *record)


cdef inline uint64_t hash_of_integer(Keys keys, i64 key) noexcept:
    """For a table of the caller's own. It is not that of the key's record."""
    return fold(fold(keys.seeds[0] ^ key, keys.seeds[1]), keys.seeds[2])


cdef inline int owner_of(const Record *record, int ranks) noexcept:
    """By bits that a table uses neither for its slots' tags nor, until it is huge, for their places."""
    return (record.hash & <uint64_t>0xffffffff) * ranks >> 32
