"""The requests of `messages/format.pxd`, written out a second time, and a generator of doubtful ones."""

import struct
from typing import NamedTuple

from osc_rdma._core import domain
from osc_rdma._transports.interface import Role

PUT, GET, ACCUMULATE, APPLY, ADD, SWAP, NOTIFY, LOOK_UP, LOCK, CANCEL, NOTHING = range(11)
ACKNOWLEDGE, FETCH, INDEXED, STREAMED, RECALLED = 1, 2, 4, 8, 128
NO_PLACE, PLACES = -1, 128
NO_OP, SWAP_IF_EQUAL, OPERATIONS, TYPES = 13, 14, 15, 26
FRAGMENT = 262144
_HEAD = struct.Struct("BBH3BxQQQ")
_EXTREMES = (0, 1, -1, 8, -8, FRAGMENT, FRAGMENT + 1, 1 << 31, 1 << 32, 1 << 62, (1 << 63) - 1, (1 << 63) - 8, 1 << 63)


class Exposure(NamedTuple):
    """Requests with this key may touch the offsets from `low` to `high`."""

    key: int
    low: int
    high: int


def exposed_keys():
    """The keys of the memory of this process's windows, oldest first."""
    return sorted(each.memory.registrations[Role.DATA].key for each in domain.live)


def _words(*values):
    return struct.pack(f"{len(values)}Q", *(value % (1 << 64) for value in values))


def request(kind, key, offset, size, flags=0, blocks=0, operator=(0, 0, 0)):
    """The head of a request."""
    return _HEAD.pack(kind, flags, blocks, *operator, key, offset % (1 << 64), size % (1 << 64))


def pattern(repeats, step, place, blocks=()):
    """What follows the head of a transfer with blocks."""
    return _words(repeats, step, place, *blocks)


class Generator:
    """Requests that are valid or nearly so, and lie at the edges of what is exposed."""

    def __init__(self, random, memories, words):
        self._random, self._memories, self._words = random, memories, words
        self._remembered = {}

    def reconnect(self):
        """The next requests go over a new link. Now and then they recall what only the last one remembered."""
        if self._random.random() < 0.9:
            self._remembered = {}

    def doubtful(self):
        random = self._random
        message = bytearray(self._transfer() if random.random() < 0.8 else self._atomic())
        fault = random.randrange(12)
        if fault == 0:
            message[random.randrange(8)] = random.choice([0, 1, 255, random.randrange(32), random.randrange(256)])
        elif fault == 1:
            message[random.randrange(min(len(message), 120))] ^= 1 << random.randrange(8)
        elif fault in (2, 3):
            at = 8 * random.randrange(2, min(len(message) // 8, 15))
            message[at : at + 8] = _words(random.choice(_EXTREMES))
        elif fault == 4:
            message[8:16] = _words(random.choice([0, *(each.key for each in self._words + self._memories)]))
        elif fault == 5 and random.random() < 0.3:
            return random.choice([message[: random.randrange(len(message))], random.randbytes(random.randrange(200))])
        return message

    def _place(self, exposure, low, high):
        """An offset for something that reaches from `low` to `high` around it."""
        random = self._random
        edge = random.choice([exposure.low - low, exposure.high - high, random.randrange(exposure.low, exposure.high)])
        return edge + random.choice([0, 0, 0, 0, 1, -1, 8, -8])

    def _atomic(self):
        random = self._random
        kind = random.choice([ADD, SWAP, NOTIFY, LOOK_UP, LOCK, CANCEL, NOTHING])
        exposure = random.choice(self._memories if kind == LOOK_UP else self._words)
        head = request(kind, exposure.key, self._place(exposure, 0, 8), random.choice(_EXTREMES), random.randrange(4))
        return head + bytes(8 * (kind == SWAP))

    def _layout(self):
        """Its flags, how many blocks it has and their description, its size, and the offsets that it spans."""
        random = self._random
        length, form = random.choice([1, 3, 8, 32, 32, 96, 512]), random.randrange(4)
        if form == 0:
            offsets = [random.randrange(-2000, 2000) for _ in range(random.choice([1, 2, 7, 7, 100, 1024, 1025]))]
            return INDEXED, len(offsets), offsets, length * len(offsets), min(offsets), max(offsets) + length
        if form == 1:
            runs = [
                (random.randrange(-500, 500), length, random.choice([1, 2, 5]), random.randrange(-700, 700))
                for _ in range(random.choice([1, 1, 2, 3, 3, 256, 257]))
            ]
            ends = [offset + block * stride for offset, _, count, stride in runs for block in (0, count - 1)]
            size = sum(length * count for _, _, count, _ in runs)
            return 0, len(runs), [word for run in runs for word in run], size, min(ends), max(ends) + length
        size = random.choice([length, length, length, FRAGMENT // 2, FRAGMENT, FRAGMENT + length])
        return STREAMED * (random.random() < 0.25), 0, [], size, 0, size

    def _repeated_layout(self):
        """Like `_layout`, with its pattern. The blocks may be ones that the target has been told to remember."""
        random = self._random
        if self._remembered and random.random() < 0.5:
            place = random.choice(list(self._remembered))
            flags, blocks, _, size, low, high = self._remembered[place]
            flags, listed = flags | RECALLED, []
        else:
            flags, blocks, listed, size, low, high = layout = self._layout()
            if not blocks:
                return flags, 0, b"", size, low, high
            place = random.choice([NO_PLACE, NO_PLACE, 0, 0, 1, PLACES - 1, random.randrange(-2, PLACES + 2)])
            if place != NO_PLACE:
                self._remembered[place] = layout
        repeats, step = random.choice([1, 1, 2, 9, 70]) if size < 4000 else 1, random.randrange(-300, 300)
        reach = (repeats - 1) * step
        description = pattern(repeats, step, place, listed)
        return flags, blocks, description, size * repeats, low + min(reach, 0), high + max(reach, 0)

    def _transfer(self):
        random = self._random
        kind, exposure = random.choice([PUT, GET, ACCUMULATE, APPLY]), random.choice(self._memories)
        flags, blocks, description, size, low, high = self._repeated_layout()
        operator = random.randrange(OPERATIONS), random.randrange(1, TYPES), random.choice([0, 0, 0, 3, 4])
        copies = {NO_OP: 0, SWAP_IF_EQUAL: 2}.get(operator[0], 1) if kind >= ACCUMULATE else kind == PUT
        offset = self._place(exposure, low, high)
        head = request(kind, exposure.key, offset, size, flags | random.randrange(4), blocks, operator)
        padding = 0 if flags & STREAMED else -copies * size % 8
        return head + description + random.randbytes(copies * size + padding)
