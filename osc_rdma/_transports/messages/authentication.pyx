"""Proofs of knowing a secret, by SipHash-2-4. The agent can't call Python's `hmac`, as that needs the GIL.

The target sends a challenge; the origin answers with a nonce and its proof; the target answers with its own proof.
"""

from libc.string cimport memcpy


cdef inline uint64_t rotated(uint64_t word, int bits) noexcept nogil:
    return word << bits | word >> (64 - bits)


cdef inline void mix(uint64_t *v, int rounds) noexcept nogil:
    while rounds:
        v[0] += v[1]
        v[2] += v[3]
        v[1], v[3] = rotated(v[1], 13) ^ v[0], rotated(v[3], 16) ^ v[2]
        v[0] = rotated(v[0], 32) + v[3]
        v[2] += v[1]
        v[1], v[3] = rotated(v[1], 17) ^ v[2], rotated(v[3], 21) ^ v[0]
        v[2] = rotated(v[2], 32)
        rounds -= 1


cdef uint64_t hash_words(Block key, const uint64_t *words, int count) noexcept nogil:
    cdef uint64_t[4] v = [
        key.low ^ 0x736f6d6570736575ULL, key.high ^ 0x646f72616e646f6dULL,
        key.low ^ 0x6c7967656e657261ULL, key.high ^ 0x7465646279746573ULL,
    ]
    cdef uint64_t word
    cdef int index
    for index in range(count + 1):
        word = words[index] if index < count else <uint64_t>(8 * count) << 56
        v[3] ^= word
        mix(v, 2)
        v[0] ^= word
    v[2] ^= 0xff
    mix(v, 4)
    return v[0] ^ v[1] ^ v[2] ^ v[3]


cdef Block prove(Block secret, Block challenge, Block nonce, int side) noexcept nogil:
    cdef uint64_t[5] words = [challenge.low, challenge.high, nonce.low, nonce.high, 2 * side]
    cdef Block proof
    proof.low = hash_words(secret, words, 5)
    words[4] += 1
    proof.high = hash_words(secret, words, 5)
    return proof


cdef Block block_of(bytes data) except *:
    cdef Block block
    if len(data) != sizeof(Block):
        raise ValueError(f"expected {sizeof(Block)} bytes, not {len(data)}")
    memcpy(&block, <char *>data, sizeof(Block))
    return block


def proofs(bytes secret, bytes challenge, bytes nonce):
    """The origin's proof and the target's."""
    cdef Block origin = prove(block_of(secret), block_of(challenge), block_of(nonce), BY_ORIGIN)
    cdef Block target = prove(block_of(secret), block_of(challenge), block_of(nonce), BY_TARGET)
    return (<char *>&origin)[:sizeof(Block)], (<char *>&target)[:sizeof(Block)]


def siphash(bytes key, bytes words):
    """Of whole 64-bit words, to compare with the published values."""
    return hash_words(block_of(key), <const uint64_t *><const char *>words, len(words) // sizeof(uint64_t))
