#include "kernels.h"

#include <stdatomic.h>

/* The loader picks a clone by processor, so one wheel is fast everywhere. It needs glibc's indirect functions. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_ADDRESS__)
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED
#endif

#ifdef __FLT128_MANT_DIG__
typedef _Float128 quad;
#elif defined(__SIZEOF_FLOAT128__)
typedef __float128 quad;
#else
typedef long double quad;
#endif

#define STORED(name, T) typedef T name##_t __attribute__((aligned(1), may_alias));
#define STORED_COMPLEX(name, T) typedef struct __attribute__((packed, may_alias)) { T re, im; } name##_t;
STORED(i1, int8_t) STORED(i2, int16_t) STORED(i4, int32_t) STORED(i8, int64_t) STORED(i16, __int128)
STORED(u1, uint8_t) STORED(u2, uint16_t) STORED(u4, uint32_t) STORED(u8, uint64_t)
STORED(f2, uint16_t) STORED(brain, uint16_t) STORED(f4, float) STORED(f8, double)
STORED(long, long double) STORED(quad, quad)
STORED_COMPLEX(c4, uint16_t) STORED_COMPLEX(c8, float) STORED_COMPLEX(c16, double)
STORED_COMPLEX(clong, long double) STORED_COMPLEX(cquad, quad)

#define SAME(x) (x)

/* The loops of kernel `k`, whose `k_at` applies the i-th of the packed operands to one element. */
#define SCATTERED(k)                                                                                            \
    static void k##_strided(char *target, int64_t stride, const char *source, char *result, int64_t n) {        \
        for (int64_t i = 0; i < n; i++) k##_at((char *)((uintptr_t)target + i * stride), source, result, i);    \
    }                                                                                                           \
    static void k##_indexed(char *base, const int64_t *offsets, const char *source, char *result, int64_t n) {  \
        for (int64_t i = 0; i < n; i++) k##_at((char *)((uintptr_t)base + offsets[i]), source, result, i);      \
    }

#define KERNEL(name, op, ...)                                                                                   \
    static inline name##_t name##_##op(name##_t a, name##_t b) { return __VA_ARGS__; }                          \
    VECTORISED static void name##_##op##_contiguous(char *target, const char *source, int64_t count) {          \
        name##_t *t = (name##_t *)target;                                                                       \
        const name##_t *s = (const name##_t *)source;                                                           \
        /* Two cache lines at a time, all loads first, so that a store never delays the next load. */           \
        enum { STEP = 128 / sizeof *t, AHEAD = 32 * STEP };                                                     \
        for (; count >= STEP; count -= STEP, t += STEP, s += STEP) {                                            \
            name##_t values[STEP];                                                                              \
            for (int line = 0; line < 128; line += 64) {                                                        \
                __builtin_prefetch((char *)(t + AHEAD) + line, 1);                                              \
                __builtin_prefetch((const char *)(s + AHEAD) + line);                                           \
            }                                                                                                   \
            for (int i = 0; i < STEP; i++) values[i] = name##_##op(t[i], s[i]);                                 \
            for (int i = 0; i < STEP; i++) t[i] = values[i];                                                    \
        }                                                                                                       \
        for (int64_t i = 0; i < count; i++) t[i] = name##_##op(t[i], s[i]);                                     \
    }                                                                                                           \
    static inline void name##_##op##_at(char *target, const char *source, char *result, int64_t i) {            \
        name##_t old = *(name##_t *)target;                                                                     \
        *(name##_t *)target = name##_##op(old, ((const name##_t *)source)[i]);                                  \
        if (result) ((name##_t *)result)[i] = old;                                                              \
    }                                                                                                           \
    SCATTERED(name##_##op)

#define ORDERED(name, load)                                                                                     \
    KERNEL(name, MIN, load(b) < load(a) ? b : a)                                                                \
    KERNEL(name, MAX, load(b) > load(a) ? b : a)                                                                \
    static int name##_less(const char *a, const char *b) {                                                      \
        return load(*(const name##_t *)a) < load(*(const name##_t *)b);                                         \
    }

/* Signed and unsigned integers share all but their order; `U` makes overflow wrap. */
#define INTEGER(name, U)                                                                                        \
    KERNEL(name, SUM, (U)a + (U)b) KERNEL(name, PROD, (U)a * (U)b)                                              \
    KERNEL(name, BAND, a & b) KERNEL(name, BOR, a | b) KERNEL(name, BXOR, a ^ b)                                \
    KERNEL(name, LAND, (a != 0) & (b != 0)) KERNEL(name, LOR, (a | b) != 0) KERNEL(name, LXOR, !a != !b)        \
    ORDERED(name, SAME)

#define REAL(name, load, store)                                                                                 \
    KERNEL(name, SUM, store(load(a) + load(b))) KERNEL(name, PROD, store(load(a) * load(b))) ORDERED(name, load)

#define COMPLEX(name, load, store)                                                                              \
    KERNEL(name, SUM, (name##_t){store(load(a.re) + load(b.re)), store(load(a.im) + load(b.im))})               \
    KERNEL(name, PROD, (name##_t){store(load(a.re) * load(b.re) - load(a.im) * load(b.im)),                     \
                                  store(load(a.re) * load(b.im) + load(a.im) * load(b.re))})

/* Of two values that are equal, or unordered, the one with the lower index wins. Member by member, so that a pair's
   padding is left alone, and so that the compiler vectorises the narrow types. */
#define LOCATION(name, op, beats)                                                                               \
    static inline void name##_##op(char *target, const char *source, char *result, int index_at) {              \
        name##_t a = *(name##_t *)target, b = *(const name##_t *)source;                                        \
        i4_t *index = (i4_t *)(target + index_at), old = *index, offered = *(const i4_t *)(source + index_at);  \
        int wins = (b beats a) | (!(a beats b) & (offered < old));                                              \
        if (result) memmove(result, target, sizeof a + 4);                                                      \
        if (sizeof a == 4 || wins) {                                                                            \
            *(name##_t *)target = wins ? b : a;                                                                 \
            *index = wins ? offered : old;                                                                      \
        }                                                                                                       \
    }                                                                                                           \
    VECTORISED static void name##_##op##_contiguous(char *target, const char *source, int64_t count) {          \
        enum { SIZE = sizeof(name##_t) + 4 };                                                                   \
        for (int64_t i = 0; i < count; i++) name##_##op(target + i * SIZE, source + i * SIZE, NULL, SIZE - 4);  \
    }                                                                                                           \
    static inline void name##_##op##_at(char *target, const char *source, char *result, int64_t i) {            \
        enum { SIZE = sizeof(name##_t) + 4 };                                                                   \
        name##_##op(target, source + i * SIZE, result ? result + i * SIZE : NULL, SIZE - 4);                    \
    }                                                                                                           \
    SCATTERED(name##_##op)                                                                                      \
    static void name##_##op##_padded(char *target, const char *source, int64_t stride, int64_t count) {         \
        enum { INDEX_AT = sizeof(name##_t) < 4 ? 4 : sizeof(name##_t) };                                        \
        for (int64_t i = 0; i < count; i++) name##_##op(target + i * stride, source + i * stride, NULL, INDEX_AT);\
    }

#define PAIR(name) LOCATION(name, MINLOC, <) LOCATION(name, MAXLOC, >)

INTEGER(i1, uint32_t) INTEGER(i2, uint32_t) INTEGER(i4, uint32_t) INTEGER(i8, uint64_t) INTEGER(i16, unsigned __int128)
ORDERED(u1, SAME) ORDERED(u2, SAME) ORDERED(u4, SAME) ORDERED(u8, SAME)
REAL(f2, from_half, to_half) REAL(brain, from_brain, to_brain)
REAL(f4, SAME, SAME) REAL(f8, SAME, SAME) REAL(long, SAME, SAME) REAL(quad, SAME, SAME)
COMPLEX(c4, from_half, to_half) COMPLEX(c8, SAME, SAME) COMPLEX(c16, SAME, SAME)
COMPLEX(clong, SAME, SAME) COMPLEX(cquad, SAME, SAME)
PAIR(i2) PAIR(i4) PAIR(i8) PAIR(f4) PAIR(f8) PAIR(long)

#define FUNCTIONS(name, op) name##_##op##_contiguous, name##_##op##_strided, name##_##op##_indexed
#define ENTRY(name, op) [OP_##op] = {FUNCTIONS(name, op)}
#define ARITHMETIC(name) ENTRY(name, SUM), ENTRY(name, PROD)
#define ORDER(name) ENTRY(name, MIN), ENTRY(name, MAX)
#define LOGIC(name) ENTRY(name, LAND), ENTRY(name, LOR), ENTRY(name, LXOR)
#define INTEGER_ROW(name, bits) \
    [TYPE_##name] = {ARITHMETIC(bits), ORDER(name), LOGIC(bits), ENTRY(bits, BAND), ENTRY(bits, BOR), ENTRY(bits, BXOR)}
#define REAL_ROW(name) [TYPE_##name] = {ARITHMETIC(name), ORDER(name)}
#define COMPLEX_ROW(name) [TYPE_##name] = {ARITHMETIC(name)}

const osc_kernel osc_kernels[TYPE_COUNT][OP_MINLOC] = {
    INTEGER_ROW(i1, i1), INTEGER_ROW(i2, i2), INTEGER_ROW(i4, i4), INTEGER_ROW(i8, i8), INTEGER_ROW(i16, i16),
    INTEGER_ROW(u1, i1), INTEGER_ROW(u2, i2), INTEGER_ROW(u4, i4), INTEGER_ROW(u8, i8),
    [TYPE_b1] = {LOGIC(i1)}, [TYPE_b2] = {LOGIC(i2)}, [TYPE_b4] = {LOGIC(i4)}, [TYPE_b8] = {LOGIC(i8)},
    [TYPE_b16] = {LOGIC(i16)},
    REAL_ROW(f2), REAL_ROW(brain), REAL_ROW(f4), REAL_ROW(f8), REAL_ROW(long), REAL_ROW(quad),
    COMPLEX_ROW(c4), COMPLEX_ROW(c8), COMPLEX_ROW(c16), COMPLEX_ROW(clong), COMPLEX_ROW(cquad),
};

#define PAIR_ENTRY(name, op) {FUNCTIONS(name, op), name##_##op##_padded}
#define PAIR_ROW(name) [TYPE_##name] = {PAIR_ENTRY(name, MINLOC), PAIR_ENTRY(name, MAXLOC)}
const osc_kernel osc_pair_kernels[TYPE_COUNT][2] = {
    PAIR_ROW(i2), PAIR_ROW(i4), PAIR_ROW(i8), PAIR_ROW(f4), PAIR_ROW(f8), PAIR_ROW(long),
};

const uint8_t osc_type_sizes[TYPE_COUNT] = {
    0, 1, 2, 4, 8, 16, 1, 2, 4, 8, 1, 2, 4, 8, 16,
    2, 2, 4, 8, sizeof(long_t), sizeof(quad_t), 4, 8, 16, sizeof(clong_t), sizeof(cquad_t),
};

#define LESS(name) [TYPE_##name] = name##_less
static int (*const less[TYPE_COUNT])(const char *, const char *) = {
    LESS(i1), LESS(i2), LESS(i4), LESS(i8), LESS(i16), LESS(u1), LESS(u2), LESS(u4), LESS(u8),
    LESS(f2), LESS(brain), LESS(f4), LESS(f8), LESS(long), LESS(quad),
};

int osc_allows(osc_operator o) {
    if (o.op >= OP_COUNT || o.type == TYPE_NONE || o.type >= TYPE_COUNT || o.index >= TYPE_COUNT) return 0;
    if (o.op == OP_REPLACE || o.op == OP_NO_OP) return 1;
    if (o.op == OP_MINLOC || o.op == OP_MAXLOC) return less[o.type] && less[o.index];
    if (o.index != TYPE_NONE) return 0;
    return o.op == OP_SWAP_IF_EQUAL ? o.type <= TYPE_b16 : osc_kernels[o.type][o.op].contiguous != NULL;
}

void osc_reduce_pairs(osc_operator o, char *target, const char *source, int64_t count) {
    int value = osc_type_sizes[o.type], size = value + osc_type_sizes[o.index];
    for (; count > 0; count--, target += size, source += size) {
        int below = less[o.type](source, target), above = less[o.type](target, source);
        int wins = o.op == OP_MINLOC ? below : above;
        if (wins || (!below && !above && less[o.index](source + value, target + value))) memmove(target, source, size);
    }
}

void osc_swap_if_equal(char *target, const char *source, const char *compare, char *result, int64_t size) {
    char old[16];
    if (size == 8 && (uintptr_t)target % 8 == 0) {
        /* Atomic with plain stores too, so that a swap of a whole word never undoes a neighbour's write. */
        uint64_t seen = *(const u8_t *)compare;
        atomic_compare_exchange_strong((_Atomic uint64_t *)target, &seen, *(const u8_t *)source);
        *(u8_t *)result = seen;
        return;
    }
    memcpy(old, target, size);
    if (memcmp(old, compare, size) == 0) memmove(target, source, size);
    memcpy(result, old, size);
}

extern int64_t osc_failed_swaps; /* of _system/event_counts.pyx */

static inline int retries(int has_swapped) {
    if (!has_swapped) atomic_fetch_add((_Atomic int64_t *)&osc_failed_swaps, 1);
    return !has_swapped;
}

#define ATOMICALLY(name, T)                                                                                     \
    static inline void name##_atomically(osc_operator o, _Atomic T *target, const name##_t *source,             \
                                         const name##_t *compare, name##_t *result) {                           \
        T old, new;                                                                                             \
        if (o.op == OP_SUM && o.type <= TYPE_u8) {                                                              \
            old = atomic_fetch_add(target, *source);                                                            \
        } else if (o.op == OP_SWAP_IF_EQUAL) {                                                                  \
            old = *compare;                                                                                     \
            atomic_compare_exchange_strong(target, &old, *source);                                              \
        } else if (o.op == OP_REPLACE) {                                                                        \
            old = atomic_exchange(target, *source);                                                             \
        } else {                                                                                                \
            old = atomic_load(target);                                                                          \
            do {                                                                                                \
                new = old;                                                                                      \
                if (o.op != OP_NO_OP) osc_kernel_of(o)->strided((char *)&new, 0, (const char *)source, NULL, 1); \
            } while (new != old && retries(atomic_compare_exchange_weak(target, &old, new)));                   \
        }                                                                                                       \
        if (result) *result = old;                                                                              \
    }

ATOMICALLY(u1, uint8_t) ATOMICALLY(u2, uint16_t) ATOMICALLY(u4, uint32_t) ATOMICALLY(u8, uint64_t)

void osc_operate_atomically(osc_operator o, char *target, const char *source, const char *compare, char *result) {
    int size = osc_type_sizes[o.type];
    if (size == 8) u8_atomically(o, (void *)target, (void *)source, (void *)compare, (void *)result);
    else if (size == 4) u4_atomically(o, (void *)target, (void *)source, (void *)compare, (void *)result);
    else if (size == 2) u2_atomically(o, (void *)target, (void *)source, (void *)compare, (void *)result);
    else u1_atomically(o, (void *)target, (void *)source, (void *)compare, (void *)result);
}
