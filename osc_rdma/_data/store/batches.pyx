"""Read a batch of samples in two steps: their rows of the owners' indices, and then their bytes.

layout.py has the owners' layout. This module needs no MPI.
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
from osc_rdma._data.store.records cimport ALIGNMENT, load_record
from osc_rdma._memory.new_array cimport new_array
from osc_rdma._system.atomics cimport i64, now
from osc_rdma._system.package_lock cimport package_lock

from collections import namedtuple

import numpy as np

from osc_rdma._data.libraries import on_host
from osc_rdma._data.store import masks
from osc_rdma._data.store.forms import Field
from osc_rdma._datatypes.dtypes import canonical

cnp.import_array()

cdef enum:
    VARIES = -1
    PATIENCE = 1_000_000  # nanoseconds that `take_async` waits for the index, so that the bytes can overlap

Joined = namedtuple("Joined", ["values", "offsets"], module=__name__)
cdef object new_tuple = tuple.__new__  # a named tuple's own constructor is bytecode
cdef object RECORDS = Field(np.dtype(np.uint8), ())
cdef cnp.dtype INT64 = np.dtype(np.int64)


cdef inline cnp.ndarray new_words(cnp.npy_intp count):
    return new_array(INT64, 1, &count, NULL)


cdef inline i64 *words_of(array) noexcept:
    return <i64 *>cnp.PyArray_DATA(<cnp.ndarray>array)


cdef inline bytearray new_pieces(i64 count):
    return PyByteArray_FromStringAndSize(NULL, count * sizeof(Piece))


@cython.final
@cython.internal
cdef class StoredField:
    """One field of all samples. A record's rows are its bytes."""

    cdef cnp.dtype dtype
    cdef int ndim                         # of a sample's array
    cdef cnp.npy_intp[MOST_AXES] shape    # from its second axis on
    cdef i64 row_bytes
    cdef i64 length                       # in all samples, or VARIES
    cdef i64 place                        # its word in the index; if fixed, a sample's bytes in earlier such fields
    cdef bint has_records, is_scalar

    def __init__(self, field, length, i64 place):
        self.has_records, field = field is None, field or RECORDS
        self.dtype, self.row_bytes, self.is_scalar = canonical(field.dtype), field.row_bytes, field.is_scalar
        self.length, self.place = VARIES if length is None else length, place
        self.ndim = 0 if field.row_shape is None else 1 + len(field.row_shape)
        for axis in range(1, self.ndim):
            self.shape[axis] = field.row_shape[axis - 1]

    cdef inline cnp.ndarray array(self, int ndim, i64 length, char *data):
        cdef cnp.npy_intp[MOST_AXES] shape
        memcpy(shape, self.shape, ndim * sizeof(cnp.npy_intp))
        shape[0] = length
        return new_array(self.dtype, ndim, shape, data)

    cdef inline object value(self, cnp.ndarray joined, i64 start, i64 length):
        """That of one sample, from its rows."""
        cdef char *data = cnp.PyArray_BYTES(joined) + start * self.row_bytes
        if self.has_records:
            return load_record(data, length, joined)
        if self.is_scalar:
            if cnp.PyArray_ISSTRING(joined):
                return cnp.PyArray_GETITEM(joined, data)
            return cnp.PyArray_ToScalar(data, joined)
        array = self.array(self.ndim, length, data)
        cnp.set_array_base(array, joined)
        return array


@cython.final
cdef class Catalogue:
    """What every reader knows: who holds which `ids`, the samples' `Form`, and the fields' fixed `lengths`."""

    cdef readonly Distribution ids
    cdef readonly object form
    cdef object lengths, container
    cdef bint has_masks
    cdef list keys, columns  # the hidden fields come last
    cdef i64 width           # words in a row of the index

    def __init__(self, Distribution ids not None, form, lengths):
        self.ids, self.form, self.lengths, self.container = ids, form, lengths, form.container
        self.keys, self.columns, self.has_masks = list(form.fields), [], masks.Hidden in map(type, form.fields)
        cdef i64 fixed_bytes = 0
        cdef StoredField column
        for key, field in form.fields.items():
            column = StoredField(field, lengths[key], self.width if lengths[key] is None else fixed_bytes)
            self.width += column.length == VARIES
            fixed_bytes += max(column.length, 0) * column.row_bytes
            self.columns.append(column)

    def __reduce__(self):
        return Catalogue, (self.ids, self.form, self.lengths)

    cdef bint suits(self, i64 field, library) except -1:
        """Whether another library can hold a field."""
        cdef StoredField column = self.columns[field]
        is_masked = type(self.keys[field]) is masks.Hidden or masks.Hidden(self.keys[field], "mask") in self.keys
        return not (column.has_records or is_masked) and library.has(column.dtype)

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
    """The reading of some samples, which begins at once. If it `overlaps`, it need not have ended on return.

    With a `library`, `wait` gives arrays of that. With a `delivery` too, they never lie in this process's own memory.
    """

    cdef Catalogue catalogue
    cdef object owners
    cdef bint overlaps
    cdef Access access         # of the current step. Waiters hold it, since another thread may replace it
    cdef i64 count
    cdef bytearray samples     # a `Piece` for each: its row of the index, and the next
    cdef cnp.ndarray numbers   # of each sample at its owner
    cdef cnp.ndarray rows
    cdef list values, offsets  # for each field; None during the first step
    cdef object library, delivery

    def __cinit__(self, Catalogue catalogue not None, owners, ids, bint overlaps, library=None, delivery=None):
        self.catalogue, self.owners, self.overlaps = catalogue, owners, overlaps
        self.library, self.delivery = library, delivery
        cdef cnp.ndarray numbers = numbers_of(ids, catalogue.ids.axes[0].parts.count)
        self.count = cnp.PyArray_SIZE(numbers)
        self.numbers, self.rows = new_words(self.count), new_words(self.count * 2 * catalogue.width)
        self.samples = new_pieces(self.count)
        self.locate(words_of(numbers))
        cdef i64 deadline = now() + PATIENCE if overlaps else 0
        self.access = self.get(<Piece *><char *>self.samples, self.count if catalogue.width else 0, self.rows)
        while self.values is None and not self.advance(not overlaps) and now() < deadline:
            pass

    cdef int locate(self, const i64 *ids) except -1:
        cdef Distribution distribution = self.catalogue.ids
        cdef i64 row = 8 * self.catalogue.width, index, item
        cdef Piece *samples = <Piece *><char *>self.samples
        cdef char *rows = <char *>words_of(self.rows)
        cdef Location place
        for index in range(self.count):
            item, place = from_start(&distribution.axes[0].parts, ids[index]), Location(0, 0)
            if item < 0:
                refuse(ids[index], distribution.shape[0])
            descend(&place, &distribution.axes[0], item)
            words_of(self.numbers)[index] = place.element
            samples[index] = Piece(place.element * row, 2 * row, rows + index * 2 * row, place.owner, NULL)
        return 0

    cdef inline i64 length_of(self, StoredField column, i64 index) noexcept:
        cdef i64 width = self.catalogue.width
        cdef const i64 *row = words_of(self.rows) + index * 2 * width
        return row[width + column.place] - row[column.place] if column.length == VARIES else column.length

    cdef int get_values(self) except -1:
        """Once the rows are here."""
        cdef list columns = self.catalogue.columns
        cdef list offsets = [self.offsets_of(column) for column in columns]
        cdef list values = []
        cdef i64 fields = len(columns), width = self.catalogue.width, field, index, owned
        cdef const i64 *firsts = self.catalogue.ids.axes[0].parts.starts
        cdef const i64 *starts
        cdef char *data
        cdef StoredField column
        cdef Piece *piece
        cdef bytearray room = new_pieces(self.count * fields)
        cdef Piece *pieces = <Piece *><char *>room
        cdef const Piece *samples = <Piece *><char *>self.samples
        for field in range(fields):
            column, starts = columns[field], words_of(offsets[field])
            if self.delivery is not None and self.catalogue.suits(field, self.library):
                shape = starts[self.count], *[column.shape[index] for index in range(1, column.ndim)]
                pair, address = self.delivery.room(shape, column.dtype, offsets[field])
                values.append(pair)
                data = <char *><i64>address
            else:
                values.append(column.array(max(column.ndim, 1), starts[self.count], NULL))
                data = <char *>words_of(values[field])
            for index in range(self.count):
                piece = &pieces[index * fields + field]
                piece.owner, piece.to = samples[index].owner, data + starts[index] * column.row_bytes
                piece.size = self.length_of(column, index) * column.row_bytes
                if column.length == VARIES:
                    piece.offset = words_of(self.rows)[index * 2 * width + column.place] * column.row_bytes
                else:
                    owned = firsts[piece.owner + 1] - firsts[piece.owner]
                    piece.offset = 8 * width * (owned + 1) + owned * column.place
                    piece.offset += words_of(self.numbers)[index] * piece.size
        if self.delivery is not None:
            self.delivery.divert(room, bytes([type(each) is tuple for each in values]))
        access = self.get(pieces, self.count * fields, values if self.delivery is None else (values, self.delivery))
        if self.values is None:  # or another thread was quicker
            self.access, self.values, self.offsets = access, values, offsets
        return 0

    cdef cnp.ndarray offsets_of(self, StoredField column):
        """Where each sample's rows go. Records lie apart, so that their arrays are aligned."""
        cdef cnp.ndarray offsets = new_words(self.count + 1)
        cdef i64 *starts = words_of(offsets)
        cdef i64 index, spare = ALIGNMENT - 1 if column.has_records else 0
        starts[0] = 0
        for index in range(self.count):
            starts[index + 1] = (starts[index] + self.length_of(column, index) + spare) & ~spare
        return offsets

    cdef inline object value_of(self, i64 field, i64 index):
        cdef StoredField column = <StoredField>self.catalogue.columns[field]
        cdef i64 start = words_of(self.offsets[field])[index]
        return column.value(<cnp.ndarray>self.values[field], start, self.length_of(column, index))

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
        """Once they are here: each regular field's values joined, with their offsets, and a list for each other."""
        cdef list columns = self.catalogue.columns, fields = []
        cdef i64 field, index
        self.advance(True)
        if self.delivery is not None:
            self.delivery.launch()
        for field in range(len(columns)):
            if (<StoredField>columns[field]).has_records:
                fields.append([self.value_of(field, index) for index in range(self.count)])
            elif type(self.values[field]) is tuple:  # delivered
                fields.append(new_tuple(Joined, self.values[field]))
            elif self.library is not None and self.catalogue.suits(field, self.library):
                fields.append(Joined(*map(self.library.from_numpy, (self.values[field], self.offsets[field]))))
            else:
                fields.append(new_tuple(Joined, (self.values[field], self.offsets[field])))
        return self.catalogue.contain(tuple(fields))

    @cython.binding(True)
    def apart(self):
        """A list of the samples, whose arrays are views of the joined ones."""
        cdef list samples = []
        cdef i64 fields = len(self.catalogue.columns), index, field
        self.advance(True)
        for index in range(self.count):
            sample = PyTuple_New(fields)
            for field in range(fields):
                value = self.value_of(field, index)
                Py_INCREF(value)  # the tuple takes it
                PyTuple_SET_ITEM(sample, field, value)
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
    numbers = ids if type(ids) is cnp.ndarray else np.asarray(on_host(ids))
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
