/* Reduction kernels: target[i] = target[i] op source[i], at any alignment. */
#ifndef OSC_RDMA_KERNELS_H
#define OSC_RDMA_KERNELS_H

#include <stdint.h>
#include <string.h>

#include "elements.h"

/* A pair has a value `type` and an `index` type, and is packed without padding; otherwise `index` is TYPE_NONE. */
typedef struct { uint32_t op : 8, type : 8, index : 8, unused : 8; } osc_operator;

typedef struct {
    void (*contiguous)(char *target, const char *source, int64_t count);
    /* In these two `result`, unless null, gets the old values. */
    void (*strided)(char *target, int64_t stride, const char *source, char *result, int64_t count);
    /* Element i lies at base + offsets[i], and offsets may repeat. */
    void (*indexed)(char *base, const int64_t *offsets, const char *source, char *result, int64_t count);
    /* Only for pairs: both sides hold them as C does, `stride` apart. */
    void (*padded)(char *target, const char *source, int64_t stride, int64_t count);
} osc_kernel;

extern const osc_kernel osc_kernels[TYPE_COUNT][OP_MINLOC];
extern const osc_kernel osc_pair_kernels[TYPE_COUNT][2]; /* MINLOC and MAXLOC, with an index of TYPE_i4 */
extern const uint8_t osc_type_sizes[TYPE_COUNT];

/* For an allowed operation. Null if it only moves bytes, or is on one of the rare pairs. */
static inline const osc_kernel *osc_kernel_of(osc_operator o) {
    if (o.op < OP_MINLOC) return &osc_kernels[o.type][o.op];
    if (o.op > OP_MAXLOC || o.index != TYPE_i4 || !osc_pair_kernels[o.type][0].contiguous) return 0;
    return &osc_pair_kernels[o.type][o.op - OP_MINLOC];
}

/* On AMD processors `rep movsb`, which glibc and Linux copy with, is ten times slower at these distances. */
static inline int osc_string_copy_is_slow(int64_t to, int64_t source) {
#ifdef __x86_64__
    return (uint64_t)((to - source) & 4095) - 1 < 31 && __builtin_cpu_is("amd");
#else
    return 0;
#endif
}

/* Whether these bytes are one element that the processor's atomics can take. */
static inline int osc_is_single(osc_operator o, int64_t address, int64_t size) {
    return size <= 8 && size == osc_type_sizes[o.type] && o.index == TYPE_NONE && !(address & (size - 1));
}

int osc_allows(osc_operator operation);
void osc_operate_atomically(osc_operator operation, char *target, const char *source, const char *compare, char *result);
void osc_reduce_pairs(osc_operator operation, char *target, const char *source, int64_t count);
void osc_swap_if_equal(char *target, const char *source, const char *compare, char *result, int64_t size);

#endif
