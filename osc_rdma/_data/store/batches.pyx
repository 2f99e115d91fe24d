"""Read a batch of samples in two steps: their rows of the owners' indices, and then their bytes.

forms.py has the owners' layout. This module needs no MPI.
"""

cimport cython
cimport numpy as cnp
from cpython.bytearray cimport PyByteArray_FromStringAndSize
from cpython.number cimport PyNumber_Index
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from libc.string cimport memcpy

from osc_rdma._data.access cimport Access
from osc_rdma._data.array.distribution cimport MOST_AXES, Distribution, Location, descend, from_start
from osc_rdma._data.store.pieces cimport Piece, get_pieces
from osc_rdma._memory.new_array cimport new_array
from osc_rdma._system.atomics cimport i64, now
from osc_rdma._system.package_lock cimport package_lock

from collections import namedtuple

import numpy as np

from osc_rdma._data.store import masks
from osc_rdma._datatypes.dtypes import canonical

cnp.import_array()

cdef enum:
    VARIES = -1
    PATIENCE = 1_000_000  # nanoseconds that `take_async` waits for the index, so that the bytes can overlap

Joined = namedtuple("Joined", ["values", "offsets"], module=__name__)
cdef object new_tuple = tuple.__new__  # a named tuple's own constructor is bytecode
cdef cnp.dtype INT64 = np.dtype(np.int64)


cdef inline cnp.ndarray new_words(cnp.npy_intp count):
    return new_array(INT64, 1, &count, NULL)


cdef inline i64 *words_of(array) noexcept:
    return <i64 *>cnp.PyArray_DATA(<cnp.ndarray>array)


cdef inline bytearray new_pieces(i64 count):
    return PyByteArray_FromStringAndSize(NULL, count * sizeof(Piece))


@cython.final
@cython.internal
cdef class Column:
    """One field of all samples."""

    cdef cnp.dtype dtype
    cdef int ndim                         # of a sample's array
    cdef cnp.npy_intp[MOST_AXES] shape    # from its second axis on
    cdef i64 row_bytes
    cdef i64 length                       # in all samples, or VARIES
    cdef int place                        # of a length that varies, in a row of the index

    def __init__(self, field, length, int place):
        self.dtype, self.row_bytes, self.place = canonical(field.dtype), field.row_bytes, place
        self.length = VARIES if length is None else length
        self.ndim = 0 if field.row_shape is None else 1 + len(field.row_shape)
        for axis in range(1, self.ndim):
            self.shape[axis] = field.row_shape[axis - 1]

    cdef inline cnp.ndarray array(self, int ndim, i64 length, char *data):
        cdef cnp.npy_intp[MOST_AXES] shape
        memcpy(shape, self.shape, ndim * sizeof(cnp.npy_intp))
        shape[0] = length
        return new_array(self.dtype, ndim, shape, data)


@cython.final
cdef class Catalogue:
    """What every reader knows: who holds which `ids`, the samples' `Form`, and the fields' fixed `lengths`."""

    cdef readonly Distribution ids
    cdef readonly object form
    cdef object lengths, container
    cdef bint has_masks
    cdef list keys, columns  # the hidden fields come last
    cdef i64 width           # words in a row of the index
    cdef i64 sample_bytes    # if there is no index

    def __init__(self, Distribution ids not None, form, lengths):
        self.ids, self.form, self.lengths, self.container = ids, form, lengths, form.container
        self.keys, self.columns, self.has_masks = list(form.fields), [], masks.Hidden in map(type, form.fields)
        for key, field in form.fields.items():
            if lengths[key] is None:
                self.width = max(self.width, 1) + 1
            else:
                self.sample_bytes += lengths[key] * field.row_bytes
            self.columns.append(Column(field, lengths[key], self.width - 1))

    def __reduce__(self):
        return Catalogue, (self.ids, self.form, self.lengths)

    cdef object contain(self, tuple fields):
        """A sample or a batch, of a value for each field."""
        cdef Py_ssize_t index
        if self.has_masks:
            fields = tuple(masks.joined(dict(zip(self.keys, fields))).values())
        if self.container is None:
            return fields[0]
        if self.container is dict:
            return {self.keys[index]: fields[index] for index in range(len(fields))}
        return fields if self.container is tuple else new_tuple(self.container, fields)


@cython.final
cdef class Batch:
    """The reading of some samples, which begins at once. If it `overlaps`, it need not have ended on return."""

    cdef Catalogue catalogue
    cdef object owners
    cdef bint overlaps
    cdef Access access         # of the current step. Waiters hold it, since another thread may replace it
    cdef i64 count
    cdef bytearray samples     # a `Piece` for each: its row of the index; without an index, its bytes
    cdef cnp.ndarray rows
    cdef list values, offsets  # for each field; None during the first step

    def __cinit__(self, Catalogue catalogue not None, owners, ids, bint overlaps):
        self.catalogue, self.owners, self.overlaps = catalogue, owners, overlaps
        cdef cnp.ndarray numbers = numbers_of(ids, catalogue.ids.axes[0].parts.count)
        self.count = cnp.PyArray_SIZE(numbers)
        self.rows = new_words(self.count * catalogue.width)
        self.samples = new_pieces(self.count)
        self.locate(words_of(numbers))
        cdef i64 deadline = now() + PATIENCE if overlaps else 0
        self.access = self.get(<Piece *><char *>self.samples, self.count if catalogue.width else 0, self.rows)
        while self.values is None and not self.advance(not overlaps) and now() < deadline:
            pass

    cdef int locate(self, const i64 *ids) except -1:
        cdef Distribution distribution = self.catalogue.ids
        cdef i64 width = self.catalogue.width, size = 8 * width or self.catalogue.sample_bytes, index, item
        cdef Piece *samples = <Piece *><char *>self.samples
        cdef i64 *rows = words_of(self.rows)
        cdef Location place
        for index in range(self.count):
            item, place = from_start(&distribution.axes[0].parts, ids[index]), Location(0, 0)
            if item < 0:
                refuse(ids[index], distribution.shape[0])
            descend(&place, &distribution.axes[0], item)
            samples[index] = Piece(place.element * size, size, <char *>(rows + index * width), place.owner, NULL)
        return 0

    cdef int get_values(self) except -1:
        """Once the rows are here."""
        cdef list columns = self.catalogue.columns
        cdef list offsets = [self.offsets_of(column) for column in columns]
        cdef list values = []
        cdef i64 fields = len(columns), width = self.catalogue.width, field, index, offset
        cdef const i64 *starts
        cdef char *data
        cdef Column column
        cdef Piece *piece
        for field in range(fields):
            column = columns[field]
            values.append(column.array(max(column.ndim, 1), words_of(offsets[field])[self.count], NULL))
        cdef bytearray room = new_pieces(self.count * fields)
        cdef Piece *pieces = <Piece *><char *>room
        cdef const Piece *samples = <Piece *><char *>self.samples
        for field in range(fields):
            column, starts, data = columns[field], words_of(offsets[field]), <char *>words_of(values[field])
            for index in range(self.count):
                piece = &pieces[index * fields + field]
                if field:
                    offset = (piece - 1).offset + (piece - 1).size
                else:
                    offset = words_of(self.rows)[index * width] if width else samples[index].offset
                piece.offset, piece.owner = offset, samples[index].owner
                piece.size = (starts[index + 1] - starts[index]) * column.row_bytes
                piece.to = data + starts[index] * column.row_bytes
        access = self.get(pieces, self.count * fields, values)
        if self.values is None:  # or another thread was quicker
            self.access, self.values, self.offsets = access, values, offsets
        return 0

    cdef cnp.ndarray offsets_of(self, Column column):
        cdef cnp.ndarray offsets = new_words(self.count + 1)
        cdef i64 *starts = words_of(offsets)
        cdef const i64 *rows = words_of(self.rows)
        cdef i64 index, length, width = self.catalogue.width
        starts[0] = 0
        for index in range(self.count):
            length = rows[index * width + column.place] if column.length == VARIES else column.length
            starts[index + 1] = starts[index] + length
        return offsets

    cdef Access get(self, Piece *pieces, i64 count, held):
        cdef Access access = self.owners.begin(self.overlaps)
        get_pieces(access, self.catalogue.ids.ranks, pieces, count, held)
        if self.overlaps:
            access.push()
        return access

    cdef bint advance(self, bint block) except -1:
        """Return whether all has arrived."""
        cdef Access access
        with cython.critical_section(package_lock):
            access = self.access
            if self.values is None:
                if not has_ended(access, block):
                    return False
                self.get_values()
                access = self.access
            return has_ended(access, block)

    @cython.binding(True)
    def test(self):
        """Whether `wait` would return at once."""
        return self.advance(False)

    @cython.binding(True)
    def wait(self):
        """Each field's values joined, with their offsets, once they are here."""
        self.advance(True)
        return self.catalogue.contain(tuple([new_tuple(Joined, pair) for pair in zip(self.values, self.offsets)]))

    @cython.binding(True)
    def apart(self):
        """A list of the samples, whose arrays are views of the joined ones."""
        cdef list columns = self.catalogue.columns, samples = []
        cdef i64 fields = len(columns), index, field
        cdef const i64 *starts
        cdef Column column
        self.advance(True)
        for index in range(self.count):
            sample = PyTuple_New(fields)
            for field in range(fields):
                column, joined, starts = columns[field], self.values[field], words_of(self.offsets[field]) + index
                array = column.array(column.ndim, starts[1] - starts[0],
                                     <char *>words_of(joined) + starts[0] * column.row_bytes)
                cnp.set_array_base(array, joined)
                Py_INCREF(array)  # the tuple takes it
                PyTuple_SET_ITEM(sample, field, array)
            samples.append(self.catalogue.contain(sample))
        return samples


cdef inline bint has_ended(Access access, bint block) except -1:
    if block:
        access.wait()
    return block or access.test()


cdef cnp.ndarray numbers_of(ids, i64 samples):
    """The ids as packed 64-bit integers."""
    cdef cnp.ndarray numbers
    cdef Py_ssize_t index
    if type(ids) is list:
        ids = tuple(ids)
        numbers = new_words(len(<tuple>ids))
        for index, each in enumerate(<tuple>ids):
            if type(each) is bool:
                raise TypeError("the ids of samples must be integers, not bool")
            try:
                words_of(numbers)[index] = PyNumber_Index(each)
            except OverflowError:
                refuse(each, samples)
        return numbers
    numbers = ids if type(ids) is cnp.ndarray else np.asarray(ids)
    if cnp.PyArray_NDIM(numbers) != 1:
        raise TypeError(f"the ids of samples must have one axis, not {cnp.PyArray_NDIM(numbers)}")
    if cnp.PyArray_TYPE(numbers) == cnp.NPY_INT64 and cnp.PyArray_ISCARRAY_RO(numbers):
        return numbers
    if numbers.size and numbers.dtype.kind not in "iu":
        raise TypeError(f"the ids of samples must be integers, not {numbers.dtype}")
    if numbers.size and numbers.dtype.kind == "u" and numbers.max() >= samples:  # or it might become negative
        refuse(numbers.max(), samples)
    return numbers.astype(INT64)


cdef int refuse(number, i64 samples) except -1:
    raise IndexError(f"sample {number} is out of bounds for a store of {samples}")
