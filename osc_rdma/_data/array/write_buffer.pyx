"""The writes of `GlobalArray.batch`, from all of a rank's threads, in the one order in which they were made.

A *record* is an element or a row, with the indices of the axes that name it. The buffer has records of one *form*: the
same operator, and as many indices. They leave as one accumulate with index arrays, when the buffer is full or another
form comes. Puts leave as accumulates too, since only those keep their order without a wait. Whatever else accesses the
array must `settle` first.

Sending costs as much as some dozens of writes to mapped memory. So after each `settle` that many are made at once, and
a loop that reads between its writes is hardly slower for being in a batch.
"""

cimport cython

from osc_rdma._core.flush cimport COMPLETE, REPORT
from osc_rdma._data.array.points cimport BYTES_A_BLOCK, chunk_for
from osc_rdma._data.array.selection cimport Along, select
from osc_rdma._data.array.selection_transfers cimport start
from osc_rdma._datatypes.layout cimport OP_REPLACE
from osc_rdma._system.atomics cimport release
from osc_rdma._system.package_lock cimport package_lock

import numpy as np

from osc_rdma._datatypes import elements

cnp.import_array()

cdef enum:
    LARGEST = 65536       # bytes of a write; a larger one hardly notices its round trip
    MOST_VALUES = 2097152  # bytes in the buffer
    MOST_HELD = 16777216  # bytes
    UNBUFFERED = 256

LARGEST_DEFERRED = LARGEST


@cython.final
cdef class WriteBuffer:
    def __init__(self, Distribution distribution not None, RankOwners owners not None):
        self.distribution, self.owners, self.domain = distribution, owners, owners.domain
        self.unbuffered = UNBUFFERED

    def open(self):
        with cython.critical_section(package_lock):
            self.domain.require_open()
            self.replace = self.replace or OP_REPLACE | type_for_puts(self.distribution.dtype) << 8
            self.guard = self.guard or Guard(self.domain.team)
            release(&self.batches, self.batches + 1)  # pairs with the compiled caller's acquire, for `replace`

    def close(self):
        with cython.critical_section(package_lock):
            poke(&self.batches, self.batches - 1)
            self.settle()

    cpdef bint defer(self, Selection selection, cnp.ndarray source, tuple operator) except -1:
        """Take a put, or with `operator` an accumulate. If this returns False, the caller must make it itself."""
        if not self.batches or not 0 < selection.nbytes <= LARGEST or self.domain.closed is not None:
            return False
        cdef i64 kernel = self.replace if operator is None else <i64>operator[0] | <i64>operator[1] << 8
        cdef i64 named = axes_named(selection), length = selection.nbytes // selection.points
        if named and append_points(self, selection, form_of(kernel, named), source):
            return True
        with self.guard:
            if not self.batches:  # it has ended during the wait
                return False
            poke(&self.is_dirty, True)
            if 0 < send(self) < UNBUFFERED and not peek(&self.domain.origin.dirty_count):
                finish(self)  # forms alternate on mapped memory, where writing at once is faster
                return False
            if not named or selection.points > chunk_for(self.distribution.ranks):
                begin(self, selection, source, kernel)
                return True
            make_room(self, form_of(kernel, named), length)
        return self.defer(selection, source, operator)

    cpdef int settle(self) except -1:
        """Complete all writes that have been taken."""
        if acquire(&self.is_dirty) and self.domain.closed is None:
            with self.guard:
                send(self)
                finish(self)
        return 0


cdef int type_for_puts(dtype) except -1:
    return elements.type_of_dtype(dtype) or elements.sized_type("u", 1)


cdef i64 axes_named(Selection selection) noexcept:
    """If each point is a record, the axes that name it: all later ones are whole. Otherwise 0."""
    cdef i64 named = selection.distribution.ndim, axis
    cdef const Along *along = selection.along
    while named > 1 and not along[named - 1].picks and along[named - 1].step == 1:
        if along[named - 1].count != selection.distribution.axes[named - 1].parts.count:
            break
        named -= 1
    for axis in range(named):
        if along[axis].count != 1:
            return 0
    return named


cdef bint append_points(WriteBuffer self, Selection selection, i64 form, cnp.ndarray source) noexcept:
    cdef i64 axis, at
    cdef i64 *indices
    cdef Along along
    if not reserve(self, form, selection.points):
        return False
    for axis in range(form >> 16):
        indices, along = self.indices + axis * self.room + self.count, selection.along[axis]
        for at in range(selection.points):
            indices[at] = along.picks[at] if along.picks else along.start
    commit(self, <char *>cnp.PyArray_DATA(source), selection.points, selection.nbytes // selection.points)
    return True


cdef int make_room(WriteBuffer self, i64 form, i64 length) except -1:
    """For an empty buffer."""
    cdef i64 room = min(chunk_for(self.distribution.ranks), MOST_VALUES // length)
    self.index_array, self.value_array = np.empty((form >> 16, room), np.int64), np.empty((room, length), np.uint8)
    spin_lock.lock(&self.lock)
    self.form, self.room = form, room
    self.indices, self.values = <i64 *>cnp.PyArray_DATA(self.index_array), <char *>cnp.PyArray_DATA(self.value_array)
    spin_lock.unlock(&self.lock)
    return 0


cdef i64 send(WriteBuffer self) except -1:
    """Begin the records' transfers, and leave no room. Return how many there were."""
    spin_lock.lock(&self.lock)
    cdef i64 count = self.count
    self.count = self.room = 0
    spin_lock.unlock(&self.lock)
    indices, values, self.index_array, self.value_array = self.index_array, self.value_array, None, None
    if count:
        begin(self, select(self.distribution, tuple(indices[:, :count])), values[:count], self.form)
    return count


cdef int begin(WriteBuffer self, Selection selection, cnp.ndarray source, i64 kernel) except -1:
    """The transfers get a copy of the source. No access waits for them, but the flush in `finish`."""
    if self.held > MOST_HELD:
        self.domain.flush_all(False, COMPLETE | REPORT)
        self.held = 0
    self.held += selection.nbytes + (selection.points + 16) * BYTES_A_BLOCK
    return start(self.owners.begin(), selection, source.copy(), None, (kernel & 255, kernel >> 8 & 255))


cdef int finish(WriteBuffer self) except -1:
    self.domain.flush_all(False, COMPLETE | REPORT)
    self.held = 0
    poke(&self.unbuffered, UNBUFFERED)
    release(&self.is_dirty, False)  # pairs with the acquire of a reader, which may then look at the memory
    return 0
