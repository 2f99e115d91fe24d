"""Read a batch of samples in two steps: their rows of the owners' indices, and then their bytes.

forms.py has the owners' layout. This module needs no MPI.
"""

cimport cython
cimport numpy as cnp
from cpython.number cimport PyNumber_Index
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from osc_rdma._data.access cimport Access
from osc_rdma._data.ownership cimport Borders, Tally, from_start, part_of
from osc_rdma._data.store.pieces cimport Piece, get_pieces
from osc_rdma._memory.new_array cimport new_array
from osc_rdma._system.atomics cimport i64, now
from osc_rdma._system.package_lock cimport package_lock

from collections import namedtuple

import numpy as np

from osc_rdma._datatypes.dtypes import canonical

cnp.import_array()

cdef enum:
    MOST_AXES = 64
    VARIES = -1
    PATIENCE = 1_000_000  # nanoseconds that `take_async` waits for the index, so that the bytes can overlap

Joined = namedtuple("Joined", ["values", "offsets"], module=__name__)
cdef object new_tuple = tuple.__new__  # a named tuple's own constructor is bytecode
cdef cnp.dtype INT64 = np.dtype(np.int64)


cdef inline cnp.ndarray new_words(cnp.npy_intp count):
    return new_array(INT64, 1, &count, NULL)


cdef inline i64 *words_of(array) noexcept:
    return <i64 *>cnp.PyArray_DATA(<cnp.ndarray>array)


@cython.final
@cython.internal
cdef class Column:
    """One field of all samples."""

    cdef object key
    cdef cnp.dtype dtype
    cdef int ndim                         # of a sample's array
    cdef cnp.npy_intp[MOST_AXES] shape    # from its second axis on
    cdef i64 row_bytes
    cdef i64 length                       # in all samples, or VARIES
    cdef int place                        # of a length that varies, in a row of the index

    def __init__(self, key, field, length, int place):
        self.key, self.dtype, self.row_bytes, self.place = key, canonical(field.dtype), field.row_bytes, place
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
    """What every reader knows: the owners' borders, the samples' `Form`, and the fields' fixed `lengths`."""

    cdef readonly Borders borders
    cdef readonly object form
    cdef object lengths, container
    cdef bint is_plain
    cdef list columns
    cdef i64 width         # words in a row of the index
    cdef i64 sample_bytes  # if there is no index
    cdef Tally tally

    def __init__(self, Borders borders not None, form, lengths):
        self.borders, self.form, self.lengths, self.container = borders, form, lengths, form.container
        self.tally, self.columns, self.is_plain = Tally(len(borders.starts) - 1), [], form.is_plain()
        for key, field in form.fields.items():
            if lengths[key] is None:
                self.width = max(self.width, 1) + 1
            else:
                self.sample_bytes += lengths[key] * field.row_bytes
            self.columns.append(Column(key, field, lengths[key], self.width - 1))

    def __reduce__(self):
        return Catalogue, (self.borders, self.form, self.lengths)

    cdef object contain(self, tuple fields):
        cdef Py_ssize_t index
        if not self.is_plain:
            return self.form.assemble(fields)
        if self.container is None:
            return fields[0]
        if self.container is tuple:
            return fields
        return {(<Column>self.columns[index]).key: fields[index] for index in range(len(fields))}


@cython.final
cdef class Batch:
    """The reading of some samples, which begins at once. If it `overlaps`, it need not have ended on return."""

    cdef Catalogue catalogue
    cdef object owners
    cdef bint overlaps
    cdef Access access         # of the current step. Waiters hold it, since another thread may replace it
    cdef i64 count
    cdef Piece *samples        # each one's row of the index; without an index, its bytes
    cdef cnp.ndarray rows
    cdef list values, offsets  # for each field; None during the first step

    def __cinit__(self, Catalogue catalogue not None, owners, ids, bint overlaps):
        self.catalogue, self.owners, self.overlaps = catalogue, owners, overlaps
        cdef cnp.ndarray numbers = numbers_of(ids, catalogue.borders.parts.count)
        self.count = cnp.PyArray_SIZE(numbers)
        self.rows = new_words(self.count * catalogue.width)
        self.samples = new_pieces(self.count)
        self.locate(words_of(numbers))
        cdef i64 deadline = now() + PATIENCE if overlaps else 0
        self.access = self.get_rows()
        if not overlaps:
            self.finish()
        while self.values is None and not self.test() and now() < deadline:
            pass

    def __dealloc__(self):
        free(self.samples)

    cdef int locate(self, const i64 *ids) except -1:
        cdef Borders borders = self.catalogue.borders
        cdef i64 size = 8 * self.catalogue.width or self.catalogue.sample_bytes, index, item
        cdef int owner
        for index in range(self.count):
            item = from_start(&borders.parts, ids[index])
            if item < 0:
                refuse(ids[index], borders.parts.count)
            owner = part_of(&borders.parts, item)
            self.samples[index] = Piece((item - borders.parts.starts[owner]) * size, size, NULL, owner, 0)
        return 0

    cdef Access get_rows(self):
        cdef i64 count = self.count if self.catalogue.width else 0, index
        cdef Piece *pieces = new_pieces(count)
        for index in range(count):
            pieces[index] = self.samples[index]
            pieces[index].to = <char *>(words_of(self.rows) + index * self.catalogue.width)
        return self.get(pieces, count, self.rows)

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
        cdef Piece *pieces = new_pieces(self.count * fields)
        for field in range(fields):
            column, starts, data = columns[field], words_of(offsets[field]), <char *>words_of(values[field])
            for index in range(self.count):
                piece = &pieces[index * fields + field]
                if field:
                    offset = (piece - 1).offset + (piece - 1).size
                else:
                    offset = words_of(self.rows)[index * width] if width else self.samples[index].offset
                piece.offset, piece.owner = offset, self.samples[index].owner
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
        cdef i64 index, width = self.catalogue.width
        starts[0] = 0
        for index in range(self.count):
            if column.length == VARIES:
                starts[index + 1] = starts[index] + rows[index * width + column.place]
            else:
                starts[index + 1] = starts[index] + column.length
        return offsets

    cdef Access get(self, Piece *pieces, i64 count, held):
        """This frees the pieces."""
        cdef Access access
        try:
            access = self.owners.begin(self.overlaps)
            get_pieces(access, self.catalogue.tally, pieces, count, held)
        finally:
            free(pieces)
        if self.overlaps:
            access.push()
        return access

    cdef int finish(self) except -1:
        cdef Access access = self.access
        if self.values is None:
            access.wait()
            self.get_values()
            access = self.access
        return access.wait()

    @cython.binding(True)
    cpdef bint test(self) except -1:
        """Whether `wait` would return at once."""
        cdef Access access
        with cython.critical_section(package_lock):
            access = self.access
            if self.values is None:
                if not access.test():
                    return False
                self.get_values()
                access = self.access
            return access.test()

    @cython.binding(True)
    def wait(self):
        """Each field's values joined, with their offsets, once they are here."""
        with cython.critical_section(package_lock):
            self.finish()
        return self.catalogue.contain(tuple([new_tuple(Joined, pair) for pair in zip(self.values, self.offsets)]))

    @cython.binding(True)
    def apart(self):
        """A list of the samples, whose arrays are views of the joined ones."""
        cdef list columns = self.catalogue.columns, samples = []
        cdef i64 fields = len(columns), index, field
        cdef const i64 *starts
        cdef Column column
        with cython.critical_section(package_lock):
            self.finish()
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


cdef Piece *new_pieces(i64 count) except NULL:
    cdef Piece *pieces = <Piece *>malloc((count + 1) * sizeof(Piece))
    if pieces == NULL:
        raise MemoryError(f"no memory for {count} pieces of samples")
    return pieces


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
