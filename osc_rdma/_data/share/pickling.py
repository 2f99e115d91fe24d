"""Pickle an object without its arrays, and load it again around a block of memory that holds them.

NumPy leaves many arrays inside the pickle: strided ones, dates and subclasses. So `_Pickler` reduces them itself. It
copies none, so that the only copy is the one into the block. A program's own `MPI.pickle` takes its place.
"""

from __future__ import annotations

import copyreg
import gc
import io
import pickle
from typing import Any, Literal, NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from osc_rdma._data.share.reducers import reducers
from osc_rdma._datatypes.dtypes import canonical

_ALIGNMENT = 64
_REDUCERS = "__reduce__", "__reduce_ex__", "__setstate__"


class Pickled(NamedTuple):
    stream: memoryview
    extents: list[slice]  # where each out-of-band buffer lies in the block
    arrays: list[NDArray[Any]]  # for each extent, to be written there in C order
    size: int  # of the block


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        # The callback must not refer to the pickler: a cycle would hold the program's arrays until a collection.
        buffers: list[pickle.PickleBuffer] = []
        self.dispatch_table = reducers() | copyreg.dispatch_table
        super().__init__(file, 5, buffer_callback=buffers.append)
        self.buffers = buffers
        self.stood_for: dict[pickle.PickleBuffer, NDArray[Any]] = {}

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if not (isinstance(obj, np.ndarray) and obj.nbytes) or obj.dtype.hasobject or kind in self.dispatch_table:
            return NotImplemented
        if any(getattr(kind, name) is not getattr(np.ndarray, name) for name in _REDUCERS):
            return NotImplemented
        plain = np.asarray(obj)
        is_fortran = plain.flags.f_contiguous and not plain.flags.c_contiguous
        data = pickle.PickleBuffer(bytearray())  # it must be contiguous, so an empty one takes the array's turn
        self.stood_for[data] = plain.T if is_fortran else plain
        return _array, (data, plain.shape, plain.dtype, "CF"[is_fortran], np.ndarray if kind is np.memmap else kind)


def dump(obj: object) -> Pickled:
    is_standard = gc.get_referents(MPI.pickle)[:2] == [pickle.dumps, pickle.loads]  # mpi4py has no getter for them
    stream, arrays = _dump(obj) if is_standard else _dump_by_mpi4py(obj)
    extents, end = [], 0
    for array in arrays:
        extents.append(slice(end, end + array.nbytes))
        end += array.nbytes + -array.nbytes % _ALIGNMENT
    return Pickled(stream, extents, arrays, end)


def load(stream: memoryview, extents: list[slice], block: memoryview) -> Any:
    buffers = [block[extent] for extent in extents]
    return MPI.pickle.loads_oob(stream, buffers) if buffers else MPI.pickle.loads(stream)


def _dump(obj: object) -> tuple[memoryview, list[NDArray[Any]]]:
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(obj)
    stood_for = pickler.stood_for
    arrays = [stood_for[each] if each in stood_for else np.frombuffer(each.raw(), np.uint8) for each in pickler.buffers]
    return file.getbuffer(), arrays


def _dump_by_mpi4py(obj: object) -> tuple[memoryview, list[NDArray[Any]]]:
    """Any pickler looks into `copyreg`. What the reducers give is right in other threads' pickles too."""
    if not _has_out_of_band():
        return memoryview(MPI.pickle.dumps(obj)), []
    added = {kind: reducer for kind, reducer in reducers().items() if kind not in copyreg.dispatch_table}
    copyreg.dispatch_table.update(added)
    try:
        stream, buffers = MPI.pickle.dumps_oob(obj)
    finally:
        for kind in added:
            del copyreg.dispatch_table[kind]
    return memoryview(stream), [np.asarray(each) for each in buffers]


def _has_out_of_band() -> bool:
    """Whether the functions of `MPI.pickle` take the arguments for that."""
    try:
        MPI.pickle.loads_oob(*MPI.pickle.dumps_oob(None))
    except TypeError:
        return False
    return True


def _array(
    data: memoryview, shape: tuple[int, ...], dtype: np.dtype[Any], order: Literal["C", "F"], kind: type[NDArray[Any]]
) -> NDArray[Any]:
    # Given the view itself, NumPy would look through it, and let the program make a read-only block writable.
    return np.ndarray(shape, canonical(dtype), np.frombuffer(data, np.uint8), order=order).view(kind)
