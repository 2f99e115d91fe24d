/* The numbers of operators and types, and 16-bit floats, for the processor's kernels and the GPU's alike.
   NVRTC has no headers, so this includes none: whoever includes it provides `memcpy`. */
#ifndef OSC_RDMA_ELEMENTS_H
#define OSC_RDMA_ELEMENTS_H

/* Both lists travel in messages, and elements.py names their members in the same order. */
enum {
    OP_SUM, OP_PROD, OP_MIN, OP_MAX, OP_BAND, OP_BOR, OP_BXOR, OP_LAND, OP_LOR, OP_LXOR,
    OP_MINLOC, OP_MAXLOC, OP_REPLACE, OP_NO_OP, OP_SWAP_IF_EQUAL, OP_COUNT
};
enum {
    TYPE_NONE,
    TYPE_i1, TYPE_i2, TYPE_i4, TYPE_i8, TYPE_i16, TYPE_u1, TYPE_u2, TYPE_u4, TYPE_u8,
    TYPE_b1, TYPE_b2, TYPE_b4, TYPE_b8, TYPE_b16,
    TYPE_f2, TYPE_brain, TYPE_f4, TYPE_f8, TYPE_long, TYPE_quad,
    TYPE_c4, TYPE_c8, TYPE_c16, TYPE_clong, TYPE_cquad, TYPE_COUNT
};

static inline float float_of(unsigned bits) { float value; memcpy(&value, &bits, 4); return value; }
static inline unsigned bits_of(float value) { unsigned bits; memcpy(&bits, &value, 4); return bits; }

static inline float from_half(unsigned short half) {
    unsigned sign = (unsigned)(half & 0x8000) << 16, rest = (unsigned)(half & 0x7fff) << 13;
    if ((half & 0x7c00) == 0x7c00) return float_of(sign | 0x7f800000 | rest);
    return float_of(sign | bits_of(float_of(rest) * 0x1p112f));
}

/* Drop `count` low bits, rounding to nearest and ties to even. */
static inline unsigned round_off(unsigned bits, int count) {
    return (bits + (1u << (count - 1)) - 1 + ((bits >> count) & 1)) >> count;
}

static inline unsigned short to_half(float value) {
    unsigned sign = (bits_of(value) >> 16) & 0x8000, rest = bits_of(value) & 0x7fffffff;
    if (value != value) return sign | 0x7e00;
    if (rest >= bits_of(0x1p16f)) return sign | 0x7c00;
    /* Next to 0.5, floats are as far apart as subnormal halves, so the addition does the rounding. */
    if (rest < bits_of(0x1p-14f)) return sign | (bits_of(float_of(rest) + 0.5f) - bits_of(0.5f));
    return sign | round_off(rest - (112u << 23), 13);
}

static inline float from_brain(unsigned short brain) { return float_of((unsigned)brain << 16); }
static inline unsigned short to_brain(float value) { return value != value ? 0x7fc0 : round_off(bits_of(value), 16); }

#endif
