"""Which parts of which blocks fill a rank's halo, and where they lie in its mailbox.

The mailbox follows the padded block in the rank's memory. It has two halves, for even and odd updates, and each half
has one message for each rank that fills some of the halo. The word before the mailbox, and that before each message,
have a cache line to themselves, and are for ghosts.pyx.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np

from osc_rdma._data.array.distribution import Distribution
from osc_rdma._data.array.moves import Move
from osc_rdma._memory import capacity

_LINE = 128  # bytes: messages share no cache line
_MOST_IMAGES = 65536
_LONG_ROW, _BYPASSED_FROM = 256, 16384  # bytes


class Stretch(NamedTuple):
    """Along one axis. Both indices are those of padded blocks."""

    source: int
    to: int
    length: int


Box = tuple[Stretch, ...]


class Message(NamedTuple):
    offset: int  # in a half of the mailbox
    size: int
    boxes: list[Box]


class Mailbox(NamedTuple):
    start: int  # in its rank's memory
    half: int  # bytes
    messages: dict[int, Message]  # by sender
    own: list[Box]  # that the rank's own block fills

    @property
    def end(self) -> int:
        return self.start + 2 * self.half


def require_feasible(distribution: Distribution, periodic: tuple[bool, ...], rank: int) -> None:
    """Before any plan is made, since that takes time for each box."""
    if (size := distribution.padded_bytes(rank)) >= capacity.LARGE:
        capacity.require(size, size)
    axes = zip(distribution.shape, distribution.ghosts, periodic, strict=True)
    images = math.prod(1 + 2 * -(-width // length) for length, width, wraps in axes if wraps and length)
    if images > _MOST_IMAGES:
        raise ValueError(f"the halo reaches into {images} periodic images of the array, and at most {_MOST_IMAGES} may")


def mailbox_of(distribution: Distribution, periodic: tuple[bool, ...], rank: int) -> Mailbox:
    places = enumerate(distribution.parts_of(rank))
    by_axis = [_sources(distribution, axis, part, periodic[axis]) for axis, part in places]
    messages, own, half = {}, [], 0
    for parts in itertools.product(*by_axis):
        boxes = list(itertools.product(*(sources[part] for sources, part in zip(by_axis, parts, strict=True))))
        if (sender := distribution.rank_at(parts)) == rank:
            own = [box for box in boxes if any(stretch.source != stretch.to for stretch in box)]
            continue
        messages[sender] = Message(half + _LINE, _size_of(distribution, boxes), boxes)
        half += _LINE + _whole_lines(messages[sender].size)
    return Mailbox(_whole_lines(distribution.padded_bytes(rank)) + _LINE, half, messages, own)


def receivers_of(distribution: Distribution, periodic: tuple[bool, ...], rank: int) -> set[int]:
    """The other ranks whose halos have some of this rank's block."""
    places = enumerate(distribution.parts_of(rank))
    by_axis = [_receivers(distribution, axis, part, periodic[axis]) for axis, part in places]
    return set(map(distribution.rank_at, itertools.product(*by_axis))) - {rank}


def moves_of(distribution: Distribution, boxes: list[Box], to: int | None, source: int | None) -> list[Move]:
    """The copies of these boxes. Each side is the rank of a block, or None for a message."""
    itemsize, moves, offset = distribution.dtype.itemsize, [], 0
    to_shape, source_shape = (None if rank is None else distribution.padded_shape(rank) for rank in (to, source))
    for box in boxes:
        source_index, to_index, lengths = zip(*box, strict=True)
        written, read = to_shape and (to_shape, to_index), source_shape and (source_shape, source_index)
        moves.append(Move(itemsize, lengths, written or offset, read or offset))
        offset += math.prod(lengths) * itemsize
    return moves


def is_worth_bypassing(distribution: Distribution, message: Message) -> bool:
    """Whether most of a message lies in long rows. Short ones would share cache lines with cells in use."""
    in_long_rows = [box for box in message.boxes if box[-1].length * distribution.dtype.itemsize >= _LONG_ROW]
    return _size_of(distribution, in_long_rows) >= max(_BYPASSED_FROM, message.size // 2)


def _size_of(distribution: Distribution, boxes: list[Box]) -> int:
    return sum(math.prod(stretch.length for stretch in box) for box in boxes) * distribution.dtype.itemsize


def _sources(distribution: Distribution, axis: int, part: int, is_periodic: bool) -> dict[int, list[Stretch]]:
    """The stretches of a part with its halo, by the part that holds them."""
    found: dict[int, list[Stretch]] = {}
    starts, length, width = distribution.starts[axis], distribution.shape[axis], distribution.ghosts[axis]
    first, end = int(starts[part]) - width, int(starts[part + 1]) + width
    index, end = (first, end) if is_periodic and length else (max(first, 0), min(end, length))
    while index < end:
        wrapped = index % length
        source = int(np.searchsorted(starts, wrapped, "right")) - 1
        count = min(end - index, int(starts[source + 1]) - wrapped)
        found.setdefault(source, []).append(Stretch(wrapped - int(starts[source]) + width, index - first, count))
        index += count
    return found


def _receivers(distribution: Distribution, axis: int, part: int, is_periodic: bool) -> list[int]:
    """Parts that are not empty receive from each other, or neither does."""
    empty = np.flatnonzero(np.diff(distribution.starts[axis]) == 0).tolist()
    if part in empty:
        return []
    near = [each for each in empty if part in _sources(distribution, axis, each, is_periodic)]
    return [*_sources(distribution, axis, part, is_periodic), *near]


def _whole_lines(size: int) -> int:
    return size + -size % _LINE
