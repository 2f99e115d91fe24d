# A lock for a few instructions' work, between threads with and without the GIL. Zero is unlocked.
# Its holder never waits for the GIL, and runs no Python code.

from osc_rdma._system.atomics cimport compare_swap, i64, release
from osc_rdma._system.linux cimport sched_yield


cdef inline bint try_lock(i64 *word) noexcept nogil:
    return compare_swap(word, 0, 1) == 0


cdef inline void lock(i64 *word) noexcept nogil:
    while not try_lock(word):
        sched_yield()  # the holder may share this processor


cdef inline void unlock(i64 *word) noexcept nogil:
    release(word, 0)  # pairs with the next holder's compare-and-swap
