/* C11 atomics on words that other processes share, and the system calls that go with them. */
#ifndef OSC_RDMA_ATOMICS_H
#define OSC_RDMA_ATOMICS_H

#include <limits.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define OSC_WORD(p) ((_Atomic int64_t *)(p))

static inline int64_t osc_peek(const int64_t *p) { return atomic_load_explicit(OSC_WORD(p), memory_order_relaxed); }
static inline int64_t osc_acquire(const int64_t *p) { return atomic_load_explicit(OSC_WORD(p), memory_order_acquire); }
static inline int64_t osc_load(const int64_t *p) { return atomic_load(OSC_WORD(p)); }
static inline void osc_poke(int64_t *p, int64_t v) { atomic_store_explicit(OSC_WORD(p), v, memory_order_relaxed); }
static inline void osc_release(int64_t *p, int64_t v) { atomic_store_explicit(OSC_WORD(p), v, memory_order_release); }
static inline int64_t osc_fetch_add(int64_t *p, int64_t v) { return atomic_fetch_add(OSC_WORD(p), v); }
static inline int64_t osc_fetch_or(int64_t *p, int64_t v) { return atomic_fetch_or(OSC_WORD(p), v); }
static inline int64_t osc_exchange(int64_t *p, int64_t v) { return atomic_exchange(OSC_WORD(p), v); }

static inline int64_t osc_compare_swap(int64_t *p, int64_t expected, int64_t v) {
    atomic_compare_exchange_strong(OSC_WORD(p), &expected, v);
    return expected;
}

static inline void osc_fence(void) { atomic_thread_fence(memory_order_seq_cst); }
static inline void osc_fence_acquire(void) { atomic_thread_fence(memory_order_acquire); }
static inline void osc_fence_release(void) { atomic_thread_fence(memory_order_release); }
/* Orders all but an earlier store with a later load, as x86-64 does without any instruction. */
static inline void osc_fence_acq_rel(void) { atomic_thread_fence(memory_order_acq_rel); }

static inline void osc_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb" ::: "memory"); /* `yield` takes no time on most servers */
#endif
}

static inline int64_t osc_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

/* A futex is the low half of a word: both supported processors are little-endian. */
static inline void osc_futex_wait(int64_t *p, int64_t seen, int64_t nanoseconds) {
    struct timespec limit = {nanoseconds / 1000000000, nanoseconds % 1000000000};
    syscall(SYS_futex, p, FUTEX_WAIT, (uint32_t)seen, &limit, NULL, 0);
}

static inline void osc_futex_wake(int64_t *p) { syscall(SYS_futex, p, FUTEX_WAKE, INT_MAX, NULL, NULL, 0); }

#endif
