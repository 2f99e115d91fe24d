"""Type signatures, as polynomial hashes: two long sequences of basic types compare in logarithmic time."""

from __future__ import annotations

import functools
from typing import NamedTuple

_PRIME, _BASE = (1 << 61) - 1, 0x9E3779B97F4A7C1


class Signature(NamedTuple):
    digest: int = 0
    weight: int = 1  # _BASE to the power of the length
    types: frozenset[int] = frozenset()

    @classmethod
    def of(cls, basic_type: int) -> Signature:
        return cls(basic_type + 1, _BASE, frozenset([basic_type]))

    def then(self, other: Signature) -> Signature:
        digest = (self.digest * other.weight + other.digest) % _PRIME
        return Signature(digest, self.weight * other.weight % _PRIME, self.types | other.types)

    def times(self, count: int) -> Signature:
        return _repeated(self, count)


@functools.lru_cache(maxsize=1024)
def _repeated(power: Signature, count: int) -> Signature:
    total = Signature()
    while count:
        if count & 1:
            total = total.then(power)
        power, count = power.then(power), count >> 1
    return total
