"""A rank's plain reads and writes of its own block. Under `--check`, `local` is an array that tells of those.

It tells only of what is sure to happen to just its elements: indexing by numbers and slices, ufuncs, and a few methods
and functions. Taking a view is no access.
"""

import functools
import linecache
import re

cimport cython
cimport numpy as cnp

from osc_rdma._diagnosis.races cimport order
from osc_rdma._diagnosis.races.accesses cimport LOAD, STORE, UNSEEN_WRITE, Access, cover_bytes
from osc_rdma._diagnosis.races.ledger cimport WRITTEN
from osc_rdma._diagnosis.races.order cimport Board
from osc_rdma._diagnosis.sites cimport current_site
from osc_rdma._system.atomics cimport i64
from osc_rdma._system.package_lock cimport package_lock

import numpy as np

from osc_rdma._diagnosis.intent import is_intended
from osc_rdma._diagnosis.races.order import boards
from osc_rdma._diagnosis.sites import place_of

cnp.import_array()

cdef object ndarray = np.ndarray
cdef tuple BASIC = (int, slice, type(...), type(None), np.integer)
cdef set READERS = {np.array_equal, np.concatenate, np.copy, np.dot, np.sort, np.stack, np.vdot, np.linalg.norm}


@functools.cache
def line_has(str pattern, i64 site):
    file, line = place_of(site)
    return re.search(pattern, linecache.getline(file or "", line)) is not None


def may_read(i64 site):
    """Whether a line that takes a view and drops it seems to do so for its values, and not to poll them."""
    return not (is_intended() or line_has(r"\b(while|len|nbytes|size|shape|\w*address|readonly|format)\b", site))


def watched(array):
    """An element of a structured array is a view, so such an array stays as it is."""
    return array if array.dtype.kind == "V" else array.view(Local)


cdef int note(thing, int use) except -1:
    """A store is noted before it is made, and a load afterwards. A load in the head of a `while` polls a flag."""
    cdef Board board
    if not isinstance(thing, Local) or not cnp.PyArray_SIZE(thing):
        return 0
    cdef i64 address = <i64>cnp.PyArray_DATA(thing), site
    cdef Access access
    with cython.critical_section(package_lock):
        for board in <list>boards:
            if board.low <= address < board.high and not board.is_viewed and board.domain.closed is None:
                site = current_site().key
                if use == LOAD and (is_intended() or line_has(r"\bwhile\b", site)):
                    board.acquire(board.domain.rank, WRITTEN)
                    return order.end_event()
                board.describe(&access, UNSEEN_WRITE if is_intended() else use, site)
                cover_plane(&access, thing, address - board.low)
                access.stamp = order.tick()
                return board.enter(&access)
    return 0


cdef void cover_plane(Access *access, cnp.ndarray array, i64 low) noexcept:
    """All of its bytes if they are evenly spaced blocks, and otherwise the first such plane."""
    cdef i64 length = cnp.PyArray_ITEMSIZE(array), count = 1, step = 0, stride
    cdef int axis
    for axis in range(cnp.PyArray_NDIM(array) - 1, -1, -1):
        stride = cnp.PyArray_STRIDES(array)[axis]
        if cnp.PyArray_DIMS(array)[axis] == 1 or count > 1 or abs(stride) < length:
            continue
        low += min((cnp.PyArray_DIMS(array)[axis] - 1) * stride, 0)
        if abs(stride) == length:
            length *= cnp.PyArray_DIMS(array)[axis]
        else:
            count, step = cnp.PyArray_DIMS(array)[axis], abs(stride)
    cover_bytes(access, low, low + (count - 1) * step + length)
    access.length, access.stride = length, step or length


cdef object part_of(array, index):
    """The view of what a basic index selects; or None."""
    cdef tuple entries = index if type(index) is tuple else (index,)
    for entry in entries:
        if not isinstance(entry, BASIC) or type(entry) is bool:
            return None
    return ndarray.__getitem__(array, entries if ... in entries else (*entries, ...))


cpdef object plain(thing):
    return thing.view(ndarray) if isinstance(thing, Local) else thing


def reading(str name):
    @cython.binding(True)
    def method(self, *args, **kwargs):
        result = getattr(plain(self), name)(*args, **kwargs)
        note(self, LOAD)
        return result

    return method


class Local(np.ndarray):
    """A view of a rank's block, whose reads and writes `--check` sees."""

    __slots__ = ()
    copy, flatten, tobytes, tolist = map(reading, ["copy", "flatten", "tobytes", "tolist"])
    __reduce_ex__, __repr__, __str__ = map(reading, ["__reduce_ex__", "__repr__", "__str__"])

    def __getitem__(self, index):
        result = ndarray.__getitem__(self, index)
        if not isinstance(result, ndarray):
            note(part_of(self, index), LOAD)
        return result

    def __setitem__(self, index, values):
        note(part_of(self, index), STORE)
        ndarray.__setitem__(self, index, values)
        note(values, LOAD)

    def fill(self, value):
        note(self, STORE)
        ndarray.fill(self, value)

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        outputs = kwargs.get("out", ())
        is_whole = method in ("__call__", "reduce") and kwargs.get("where", True) is True
        for output in outputs if is_whole else ():
            note(output, STORE)
        kwargs = {name: tuple(map(plain, value)) if name == "out" else plain(value) for name, value in kwargs.items()}
        result = getattr(ufunc, method)(*map(plain, inputs), **kwargs)
        for each in inputs if is_whole else ():
            note(each, LOAD)
        return outputs[0] if len(outputs) == 1 and outputs[0] is not None else result

    def __array_function__(self, function, types, args, kwargs):
        result = ndarray.__array_function__(self, function, types, args, kwargs)
        if function in READERS and "out" not in kwargs:
            note(self, LOAD)
        return result
