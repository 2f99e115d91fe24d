"""Pickle an object without its arrays, and load it again around a block that holds them. This module needs no MPI.

NumPy leaves many arrays inside the pickle: strided ones, dates and subclasses. So `Pickler` takes them out itself. It
copies none, so that the only copy is the one into the block. `share` and `Store` both use it.
"""

from __future__ import annotations

import copyreg
import functools
import pickle
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from osc_rdma._data.share import reducers
from osc_rdma._data.share.placement import array_at, lay_out

_MARK = {"osc_rdma": "buffer"}  # of another library's buffer, which is no array
_BYTES = np.dtype(np.uint8, metadata=_MARK)


class _End(NamedTuple):
    """Pickled after the value of an `Apart`."""

    start: int  # the number of arrays before that value


class Pickler(pickle.Pickler):
    def __init__(self, file: Any) -> None:
        self.arrays: list[NDArray[Any]] = []  # one for each out-of-band buffer
        self._stood_for: dict[pickle.PickleBuffer, NDArray[Any]] = {}
        self._apart: set[int] = set()  # the numbers of those that were within an `Apart`
        self._ordinary: set[type] = set()  # types that are known to need no help
        # The callback must not refer to the pickler: a cycle would hold the program's arrays until a collection.
        super().__init__(file, 5, buffer_callback=functools.partial(_take_out, self.arrays, self._stood_for))

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind in self._ordinary or kind in copyreg.dispatch_table:
            return NotImplemented
        if kind is reducers.Apart:
            return reducers.first, (obj.value, _End(len(self.arrays)))
        if kind is _End:
            self._apart.update(range(obj.start, len(self.arrays)))
            return bool, ()
        if kind is not np.ndarray:
            if (reduction := reducers.reduce(obj, 5)) is NotImplemented and not issubclass(kind, np.ndarray):
                self._ordinary.add(kind)
            return reduction
        if not obj.nbytes or obj.dtype.hasobject:
            return NotImplemented
        stand_in = pickle.PickleBuffer(bytearray())  # it must be contiguous, so an empty one takes the array's turn
        self._stood_for[stand_in] = obj
        return np.asarray, (stand_in,)

    def take_layout(self, alignment: int) -> tuple[list[Any], list[Any], int]:
        """`lay_out` the arrays that were dumped since the last call."""
        layout = lay_out(self.arrays, alignment, self._apart)
        self.arrays.clear()
        self._apart.clear()
        return layout


def _take_out(arrays: list[Any], stood_for: dict[pickle.PickleBuffer, Any], buffer: pickle.PickleBuffer) -> None:
    arrays.append(stood_for.pop(buffer) if buffer in stood_for else as_bytes(buffer.raw()))


def as_bytes(buffer: Any) -> NDArray[Any]:
    return np.frombuffer(buffer, _BYTES)


def buffers(places: Iterable[Any], block: NDArray[np.uint8]) -> list[Any]:
    """For `pickle.loads`."""
    arrays = [array_at(place, block) for place in places]
    return [each.data if each.dtype.metadata == _MARK else each for each in arrays]
