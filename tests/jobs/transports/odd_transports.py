"""Plug-ins for tests: some that differ only in how they are selected, and some with one deliberate fault each."""

import os
import threading
import time

from osc_rdma.testing.strict import Strict

LOW_32 = (1 << 32) - 1


class Eager(Strict):
    name = "eager"
    priority = 1000


class Modest(Strict):
    name = "modest"
    priority = 20


class Middling(Strict):
    name = "middling"
    priority = 75


class Absent(Strict):
    name = "absent"
    priority = 2000

    @classmethod
    def unreachable(cls, hosts):
        return os.environ.get("ABSENT_BECAUSE")


class Misnamed(Strict):
    name = "another"
    priority = 2000


class Bytewise(Strict):
    """Sound, with no alignment, no registration at the origin, and large fragments: buffers reach it without a copy."""

    registers_origin = False

    def __init__(self, comm):
        super().__init__(comm)
        self._settings = self._settings._replace(alignment=1)
        self.get_alignment, self.put_alignment, self.max_fragment = 1, 1, 1 << 16

    def _check_origin(self, local):
        return 0


class LazyFlush(Bytewise):
    """Each flush leaves the newest operation to the next one."""

    name = "lazy_flush"

    def flush(self, rank):
        queue = self._queue(rank)
        kept = [queue.pop()] if queue else []
        super().flush(rank)
        queue.extend(kept)


class ShortPut(Bytewise):
    name = "short_put"

    def put(self, rank, source, address, key):
        super().put(rank, source[:-1] if len(source) > 1000 else source, address, key)


class WidePut(Bytewise):
    name = "wide_put"

    def put(self, rank, source, address, key):
        super().put(rank, memoryview(bytes(source) + bytes(-len(source) % 8)), address, key)


class ShortGet(Bytewise):
    name = "short_get"

    def get(self, rank, result, address, key):
        super().get(rank, result[:4096], address, key)


class NarrowAdd(Bytewise):
    name = "narrow_add"

    def fetch_add(self, rank, address, key, value):
        return super().fetch_add(rank, address, key, (value + (1 << 31) & LOW_32) - (1 << 31))


class NarrowOffset(Bytewise):
    name = "narrow_offset"

    def put(self, rank, source, address, key):
        start = self._range_at(rank, key).start
        super().put(rank, source, start + (address - start & LOW_32), key)


class RacyAdd(Bytewise):
    name = "racy_add"

    def fetch_add(self, rank, address, key, value):
        old = super().fetch_add(rank, address, key, 0)
        time.sleep(0.0002)
        self.compare_swap(rank, address, key, old, (old + value + (1 << 63)) % (1 << 64) - (1 << 63))
        return old


class RacySwap(Strict):
    """Atomic with other atomics, as a network card's is, but not with the target's stores."""

    name = "racy_swap"

    def compare_swap(self, rank, address, key, expected, value):
        old = super().fetch_add(rank, address, key, 0)
        if old != expected:
            return old
        time.sleep(0.0002)
        while (seen := super().compare_swap(rank, address, key, old, value)) != old:
            if (seen ^ old) & LOW_32:  # the half that atomics count in
                return seen
            old = seen
        return expected


class FewKeys(Bytewise):
    """Sound until it has five registrations: further ones get the key of the first."""

    name = "few_keys"

    def register(self, address, size):
        return min(self._ranges) if len(self._ranges) == 5 else super().register(address, size)


class Stuck(Bytewise):
    name = "stuck"

    def flush(self, rank):
        threading.Event().wait()
