"""How an owner lays out its columns. batches.pyx reads them. This module needs no MPI.

First comes the index: a row of 64-bit integers for each sample, and one more, with a word for each field whose length
varies. It says where the value begins, counted in that field's rows from the start of the memory, and the next row says
where it ends. Then come the fields of fixed length, and last those that vary, each in the order of the form.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from osc_rdma._data.array.slabs import SLAB_BYTES, slabs
from osc_rdma._data.store.columns import Column
from osc_rdma._data.store.forms import Lengths
from osc_rdma._memory import huge_pages
from osc_rdma._memory.view import View

_HUGE_PAGE = 2 << 20


class Layout:
    """Of `count` samples, by the `lengths` that all ranks have in common."""

    def __init__(self, columns: dict[Hashable, Column], count: int, lengths: Lengths) -> None:
        fixed = [columns[key] for key in lengths if count and lengths[key] is not None]
        varying = [columns[key] for key in lengths if count and lengths[key] is None]
        self._rows, self._placed, self._taken = count + 1, [], 0
        self.size = 8 * self._rows * len(varying)
        for turn, column in enumerate(fixed + varying):
            self.size += -self.size % (column.row_bytes or 1) if turn >= len(fixed) else 0
            self._placed.append((column, self.size))
            self.size += column.values.nbytes
        self._indexed = self._placed[len(fixed) :]

    def write(self, memory: View) -> None:
        """From start to end, so that the memory takes its pages only as the columns give up theirs."""
        width = len(self._indexed)
        step = max(SLAB_BYTES // (8 * width), 1) if width else self._rows
        for first in range(0, self._rows if width else 0, step):
            end = min(first + step, self._rows)
            index = self._room(memory, 8 * width * first, (end - first, width), np.dtype(np.int64))
            for words, (column, offset) in zip(index.T, self._indexed, strict=True):
                np.add(column.starts(first, end), offset // (column.row_bytes or 1), words, dtype=np.int64)
                column.release_offsets(8 * end)
        for column, offset in self._placed:
            done = 0
            for slab in slabs(column.values.shape, SLAB_BYTES // column.values.itemsize):
                values = column.values[slab]
                self._room(memory, offset + done, values.shape, values.dtype)[...] = values
                done += values.nbytes
                column.release(done)

    def _room(self, memory: View, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        room = np.ndarray(shape, dtype, memoryview(memory), offset)
        if (end := offset + room.nbytes) > self._taken:
            end = min(end + -(memory.address + end) % _HUGE_PAGE, self.size)
            huge_pages.take(memory.address + self._taken, end - self._taken)
            self._taken = end
        return room
