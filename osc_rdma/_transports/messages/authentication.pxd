from libc.stdint cimport uint64_t

cdef enum:
    BY_ORIGIN = 0
    BY_TARGET = 1


cdef struct Block:
    # A secret, a nonce or a proof.
    uint64_t low, high


cdef Block prove(Block secret, Block challenge, Block nonce, int side) noexcept nogil
cdef Block block_of(bytes data) except *


cdef inline bint is_same(const Block *one, const Block *other) noexcept nogil:
    """In a time that doesn't tell where they differ."""
    return not (one.low ^ other.low) | (one.high ^ other.high)
