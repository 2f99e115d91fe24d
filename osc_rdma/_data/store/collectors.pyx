"""Copy samples into columns as they come. This module needs no MPI.

Only at the end is it known whether a field is regular on all ranks, so a collector must lose nothing. It keeps just the
elements while all values have one form, and can be made again from those and their kinds. Then it keeps records.
"""

cimport cython
cimport numpy as cnp
from libc.string cimport memcpy

from osc_rdma._data.store.records cimport RecordWriter, plain_array
from osc_rdma._data.store.spool cimport Spool
from osc_rdma._system.atomics cimport i64

from collections import OrderedDict

import numpy as np

from osc_rdma._data.store import samples
from osc_rdma._data.store.columns import Column

cnp.import_array()

cdef enum:
    DEEPEST = 32      # lists within lists
    MOST_KINDS = 256  # a choice is a byte
    LONGEST = 64      # string in a list, to whose length NumPy pads the others; see `samples._MOST_PADDING`

cdef object generic = np.generic


@cython.final
cdef class Collector:
    """One field."""

    cdef Spool values, offsets  # the latter is None while all values have the same `length`
    cdef i64 size, length, rows
    cdef object field           # that all values have so far, or None
    cdef dict kinds             # the number of each, while there are no `records`
    cdef bytearray choices      # such a number for each value, up to the last that is not 0
    cdef cnp.ndarray model      # no rows of the field
    cdef int ndim               # of a value
    cdef RecordWriter records
    cdef object last_type       # which is not lazy

    def __init__(self, bint as_records=False):
        self.values, self.offsets, self.size, self.length, self.rows = Spool(), None, 0, 0, 0
        self.kinds, self.choices, self.records = {}, bytearray(), RecordWriter(self.values) if as_records else None

    cpdef int add(self, value) except -1:
        cdef cnp.ndarray array
        if type(value) is not self.last_type:
            value = np.asanyarray(value) if samples.is_lazy(type(value)) else value
            self.last_type = type(value)
        if self.records is None:
            if not self.size:
                self.field = samples.field_of(value)
            array = None if self.field is None else exact_array(value)
            if array is not None and self.fits(array) and self.choose_kind(value):
                self.values.add_array(array)
                return self.count(cnp.PyArray_DIM(array, 0) if self.ndim else 1)
            earlier = self.finish() if self.size else ()
            self.__init__(True)
            for each in earlier:
                self.add_record(each)
        if self.field is not None:
            self.field = samples.common_field(self.field, samples.field_of(value))
        return self.add_record(value)

    cdef inline bint choose_kind(self, value) except -1:
        cdef object kind = type(value)
        if kind is list or kind is tuple:
            kind = kind, inner_kind(value)
        number = self.kinds.get(kind)
        if number is None:
            field = samples.common_field(self.field, samples.field_of(value))
            if field is None or len(self.kinds) == MOST_KINDS:
                return False
            self.field, number = field, self.kinds.setdefault(kind, len(self.kinds))
        if number:
            self.choices += bytes(self.size - len(self.choices))
            self.choices.append(number)
        return True

    cdef inline bint fits(self, cnp.ndarray array) except -1:
        cdef int axis
        if not self.size:
            self.ndim = cnp.PyArray_NDIM(array)
            self.model = np.empty((0, *(self.field.row_shape or ())), self.field.dtype)
        if cnp.PyArray_NDIM(array) != self.ndim:
            return False
        for axis in range(1, self.ndim):
            if cnp.PyArray_DIM(array, axis) != cnp.PyArray_DIM(self.model, axis):
                return False
        return cnp.PyArray_DESCR(array) == cnp.PyArray_DESCR(self.model) or array.dtype == self.model.dtype

    cdef int add_record(self, value) except -1:
        try:
            self.records.add(value)
        except samples.PICKLING_ERRORS:
            try:
                self.records.add(samples.picklable(value))
            except samples.PICKLING_ERRORS as error:
                raise TypeError(f"cannot pickle this rank's sample {self.size}: {error}") from None
        return self.count(self.values.size - self.rows)

    cdef inline int count(self, i64 length) except -1:
        cdef i64 index, offset
        if self.offsets is None and self.size and length != self.length:
            self.offsets = Spool()
            for index in range(self.size + 1):
                offset = index * self.length
                memcpy(self.offsets.extend(8), &offset, 8)
        self.size, self.length, self.rows = self.size + 1, length, self.rows + length
        if self.offsets is not None:
            memcpy(self.offsets.extend(8), &self.rows, 8)
        return 0

    def finish(self):
        """The column. No more may be added."""
        values = self.values.finish()
        if self.kinds:
            values = np.ndarray((self.rows, *(<object>self.model).shape[1:]), self.model.dtype, values)
        column = Column(values, self.length, self.size, self.field, [*self.kinds], self.choices, self.values.release)
        if self.offsets is not None:
            column.offsets, column.release_offsets = self.offsets.finish().view(np.int64), self.offsets.release
        return column


cdef cnp.ndarray exact_array(value):
    """An array from which its kind can make the value again, or None. `Column` does that."""
    cdef object kind = type(value)
    cdef cnp.ndarray array
    cdef int depth = 0
    if kind is cnp.ndarray:
        return value
    if is_number(kind) or kind is str or kind is bytes or isinstance(value, generic):
        return None if isinstance(value, (str, bytes)) and is_cut(value) else cnp.PyArray_FROM_O(value)
    if kind is not list and kind is not tuple:
        return plain_array(value)
    leaf, inner = value, inner_kind(value)
    while not depth or (type(leaf) is inner and depth < DEEPEST):
        leaf, depth = leaf[0] if leaf else 0.0, depth + 1
    kind = type(leaf)
    if not ((is_number(kind) or kind is str or kind is bytes) and holds_only(value, inner, kind, depth)):
        return None
    try:
        array = cnp.PyArray_FROM_O(value)
    except ValueError:  # the lists differ in length
        return None
    return array if kind is not int or cnp.PyArray_ISINTEGER(array) else None


cdef inline object inner_kind(items):
    return tuple if items and type(items[0]) is tuple else list


cdef inline bint is_number(kind) noexcept:
    return kind is int or kind is float or kind is bool or kind is complex


cdef inline bint is_cut(text) except -1:
    """NumPy takes zeros at the end for padding, and has a limit on an element's size."""
    return len(text) >> 29 or (len(text) and text[len(text) - 1] == (0 if isinstance(text, bytes) else "\0"))


cdef bint holds_only(items, inner, kind, int depth) except -1:
    for item in items:
        if type(item) is not (kind if depth == 1 else inner):
            return False
        if depth > 1:
            if not holds_only(item, inner, kind, depth - 1):
                return False
        elif not is_number(kind) and (len(item) > LONGEST or is_cut(item)):
            return False
    return True


@cython.final
cdef class Splitter:
    """A collector for each field of samples of one `kind`: dict, OrderedDict, tuple or a named tuple."""

    cdef object kind
    cdef list keys, collectors

    def __init__(self, kind, keys):
        self.kind, self.keys = kind, list(keys)
        self.collectors = [Collector() for _ in self.keys]

    def add(self, sample):
        """Return False, and add nothing, if its kind, the keys and its values would not make it again."""
        cdef Py_ssize_t index
        cdef bint is_dict = isinstance(sample, dict)
        if type(sample) is not self.kind or len(sample) != len(self.keys):
            return False
        if self.kind is OrderedDict and (sample.__dict__ or list(sample) != self.keys):
            return False
        if is_dict:
            for key in self.keys:
                if key not in <dict>sample:
                    return False
        for index in range(len(self.keys)):
            (<Collector>self.collectors[index]).add((<dict>sample)[self.keys[index]] if is_dict else sample[index])
        return True

    def finish(self):
        return {key: collector.finish() for key, collector in zip(self.keys, self.collectors)}
