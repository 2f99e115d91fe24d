# Type signatures, as polynomial hashes: two long sequences of basic types compare in logarithmic time.

from libc.stdint cimport uint64_t

from osc_rdma._system.atomics cimport i64

cdef extern from *:
    ctypedef uint64_t uint128 "unsigned __int128"


cdef struct Signature:
    # A sequence of basic types, of which a datatype holds a whole number.
    i64 bytes
    uint64_t digest
    uint64_t weight  # the base to the power of the sequence's length
    uint64_t types   # a bit for each basic type in it


cdef inline Signature basic_signature(int number, i64 size) noexcept:
    return Signature(size, number + 1, 0x9E3779B97F4A7C1ULL, 1ULL << number)


cdef inline uint64_t multiply_add(uint64_t first, uint64_t second, uint64_t addend) noexcept:
    """Modulo the prime 2**61 - 1."""
    cdef uint64_t prime = (1ULL << 61) - 1
    cdef uint128 exact = <uint128>first * second + addend
    return (<uint64_t>(exact >> 61) + <uint64_t>(exact & prime)) % prime


cdef inline Signature followed_by(Signature first, Signature second) noexcept:
    cdef uint64_t digest = multiply_add(first.digest, second.weight, second.digest)
    cdef uint64_t weight = multiply_add(first.weight, second.weight, 0)
    return Signature(first.bytes + second.bytes, digest, weight, first.types | second.types)


cdef inline Signature filling(Signature power, i64 size) noexcept:
    """The sequence, repeated until it has `size` bytes."""
    cdef Signature total = Signature(0, 0, 1, 0)
    cdef i64 count = size // power.bytes
    while count:
        if count & 1:
            total = followed_by(total, power)
        power = followed_by(power, power)
        count >>= 1
    return total


cdef inline bint is_same_sequence(Signature first, Signature second) noexcept:
    return first.bytes == second.bytes and first.digest == second.digest and first.weight == second.weight
