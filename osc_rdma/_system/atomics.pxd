# Atomics on 64-bit words. `peek` and `poke` are relaxed; `load` and the read-modify-writes are sequentially consistent.

from libc.stdint cimport int64_t

ctypedef int64_t i64

cdef extern from "osc_rdma/_system/atomics.h" nogil:
    i64 peek "osc_peek"(const i64 *word)
    i64 acquire "osc_acquire"(const i64 *word)
    i64 load "osc_load"(const i64 *word)
    void poke "osc_poke"(i64 *word, i64 value)
    void release "osc_release"(i64 *word, i64 value)
    i64 fetch_add "osc_fetch_add"(i64 *word, i64 value)
    i64 fetch_or "osc_fetch_or"(i64 *word, i64 bits)
    i64 exchange "osc_exchange"(i64 *word, i64 value)
    i64 compare_swap "osc_compare_swap"(i64 *word, i64 expected, i64 value)
    void fence "osc_fence"()
    void fence_acquire "osc_fence_acquire"()
    void fence_release "osc_fence_release"()
    void fence_acq_rel "osc_fence_acq_rel"()
    void relax "osc_relax"()
    i64 now "osc_now"()
    void futex_wait "osc_futex_wait"(i64 *word, i64 seen, i64 nanoseconds)
    void futex_wake "osc_futex_wake"(i64 *word)
    void prefetch "__builtin_prefetch"(const void *address)
    int trailing_zeros "__builtin_ctzll"(unsigned long long value)
    bint add_overflows "__builtin_add_overflow"(i64 a, i64 b, i64 *total)
    bint multiply_overflows "__builtin_mul_overflow"(i64 a, i64 b, i64 *product)


cdef struct Bell:
    # Lets a process sleep until some word near it changes.
    i64 rings
    i64 sleepers


cdef inline void ring(Bell *bell) noexcept nogil:
    # The change must come from a read-modify-write or precede a fence: that pairs with the fence in `wait.sleep`.
    if load(&bell.sleepers):
        fetch_add(&bell.rings, 1)
        futex_wake(&bell.rings)
