"""The writes of `GlobalArray.batch`, from all of a rank's threads, in the one order in which they were made.

A *record* is an element or a row, with the indices of the axes that name it. A *lane* has records of one *form*: the
same operator, and as many indices. They leave as one accumulate with index arrays, when the lane is full or another
form comes. Puts leave as accumulates too, since only those keep their order without a wait. Whatever else accesses the
array must `settle` first.

At most one lane is open: `own` to one thread, which takes no lock; or, if threads compete, `shared` to all. A thread
that closes another's `own` can't stop a record that is being written. So that lane stays until its writer sends, or no
compiled caller is left, and each `send` looks at it first.

Sending costs as much as some dozens of writes to mapped memory. So after each `settle` that many are made at once, and
a loop that reads between its writes is hardly slower for being in a batch.
"""

cimport cython

from osc_rdma._core.flush cimport COMPLETE, REPORT
from osc_rdma._data.array.points cimport BYTES_A_BLOCK, chunk_for
from osc_rdma._data.array.selection cimport Along, select
from osc_rdma._data.array.selection_transfers cimport start
from osc_rdma._datatypes.layout cimport OP_REPLACE
from osc_rdma._system.package_lock cimport package_lock

import numpy as np

from osc_rdma._datatypes import elements
from osc_rdma._system import settings
from osc_rdma._system.signals import Deferral

cnp.import_array()

cdef enum:
    LARGEST = 65536       # bytes of a write; a larger one hardly notices its round trip
    LANE_BYTES = 4194304
    MOST_HELD = 16777216  # bytes
    CHUNKS_A_LANE = 4
    UNBUFFERED = 128
    UNBUFFERED_AT_FIRST = 8

LARGEST_DEFERRED = LARGEST


@cython.final
cdef class WriteBuffer:
    """A batch is a `with` on it. No signal handler can come between the start of that and its count."""

    def __init__(self, Distribution distribution not None, RankOwners owners not None):
        self.distribution, self.owners, self.domain = distribution, owners, owners.domain

    def __enter__(self):
        with cython.critical_section(package_lock):
            self.domain.require_open()
            self.replace = self.replace or kernel_of_puts(self.distribution.dtype)
            self.guard = self.guard or Guard(self.domain.team)
            poke(&self.unbuffered, UNBUFFERED_AT_FIRST)
            release(&self.batches, self.batches + 1)  # pairs with the compiled caller's acquire, for `replace`

    def __exit__(self, *details):
        with cython.critical_section(package_lock):
            poke(&self.batches, self.batches - 1)
            try:
                self.settle()
            except KeyboardInterrupt:  # a second one ends the wait
                self.settle()
                raise

    cpdef bint defer(self, Selection selection, cnp.ndarray source, tuple operator) except -1:
        """Take a put, or with `operator` an accumulate. If this returns False, the caller must make it itself."""
        if not self.batches or not 0 < selection.nbytes <= LARGEST or self.domain.closed is not None:
            return False
        cdef i64 kernel = self.replace if operator is None else <i64>operator[0] | <i64>operator[1] << 8
        cdef i64 named = axes_named(selection), length = selection.nbytes // selection.points
        if named and append_points(self, selection, form_of(kernel, named), source):
            return True
        cdef i64 room = min(CHUNKS_A_LANE * chunk_for(self.distribution.ranks), LANE_BYTES // (length + 8 * named))
        with self.guard:
            if not self.batches:  # it has ended during the wait
                return False
            is_alone = self.last_writer in (0, this_thread())
            if 0 < send(self) < UNBUFFERED and not peek(&self.domain.origin.dirty_count):
                finish(self)  # forms alternate on mapped memory, where writing at once is faster
                return False
            if not named or selection.points > room or is_checked(self.domain):
                begin(self, selection, source, kernel)
                return True
            open_lane(self, form_of(kernel, named), room, length, is_alone)
        return self.defer(selection, source, operator)

    cpdef int settle(self) except -1:
        """Complete all writes that have been taken."""
        if not is_settled(self) and self.domain.closed is None:
            with self.guard:
                send(self)
                finish(self)
        return 0


def form_of_element(dtype, i64 kernel):
    """On an array with one axis. A put has a negative kernel."""
    return form_of(kernel if kernel >= 0 else kernel_of_puts(dtype), 1)


cdef inline bint is_checked(Domain domain) except -1:
    """The checker must see each write where it is made. It holds them back itself."""
    return domain.observer is not None and settings.checks_races()


cdef i64 kernel_of_puts(dtype) except -1:
    return OP_REPLACE | (elements.type_of_dtype(dtype) or elements.sized_type("u", 1)) << 8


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
    cdef Lane *lane = enter_lane(self)
    cdef bint fits = has_room(lane, form, selection.points)
    cdef i64 axis, at, points = selection.points
    cdef i64 *indices
    cdef Along along
    if fits:
        for axis in range(form >> 16):
            indices, along = lane.indices + axis * lane.room + lane.count, selection.along[axis]
            for at in range(points):
                indices[at] = along.picks[at] if along.picks else along.start
        commit(lane, lane.count, <char *>cnp.PyArray_DATA(source), points, selection.nbytes // points)
    leave_lane(self, lane)
    return fits


cdef int open_lane(WriteBuffer self, i64 form, i64 room, i64 length, bint is_alone) except -1:
    """After `send`. A lane keeps its arrays, since new ones would take a page fault for each few hundred records."""
    indices, values = (self.own_arrays if is_alone else self.shared_arrays) or (None, None)
    if indices is None or (len(indices), values.shape) != (form >> 16, (room, length)):
        indices, values = np.empty((form >> 16, room), np.int64), np.empty((room, length), np.uint8)
    cdef Lane lane = Lane(0, form, 0, room, <i64 *>cnp.PyArray_DATA(indices), <char *>cnp.PyArray_DATA(values))
    if is_alone:
        self.own.form, self.own.room, self.own.indices, self.own.values = form, room, lane.indices, lane.values
        self.own_arrays, self.last_writer = (indices, values), this_thread()
        poke(&self.own.writer, this_thread())
        return 0
    self.shared_arrays = indices, values
    spin_lock.lock(&self.lock)
    self.shared = lane
    spin_lock.unlock(&self.lock)
    return 0


cdef i64 send(WriteBuffer self) except -1:
    """Close the lanes, and begin their records' transfers. Return how many records there were."""
    poke(&self.is_dirty, True)
    if not (self.last_writer or self.shared.room):  # no lane has a record, or can get one
        return 0
    with Deferral():  # Ctrl-C would lose the records that have left the lanes and not yet begun
        return close_lanes(self)


cdef i64 close_lanes(WriteBuffer self) except -1:
    poke(&self.own.writer, 0)
    spin_lock.lock(&self.lock)
    cdef Lane shared = self.shared
    self.shared.count = self.shared.room = 0
    spin_lock.unlock(&self.lock)
    # This follows the look at `shared`, so it includes any record that one of those was made after.
    cdef i64 first = self.sent, end = acquire(&self.own.count)
    release(&self.sent, end)  # pairs with `is_settled`
    if self.last_writer == this_thread() or not self.handles:
        self.last_writer = 0
        release(&self.own.count, 0)
        release(&self.sent, 0)
    send_records(self, self.own_arrays, first, end, self.own.form)
    send_records(self, self.shared_arrays, 0, shared.count, shared.form)
    return end - first + shared.count


cdef int send_records(WriteBuffer self, tuple arrays, i64 first, i64 end, i64 form) except -1:
    cdef Selection selection
    cdef i64 stop
    while first < end:
        indices, values = arrays
        stop = min(first + chunk_for(self.distribution.ranks), end)
        selection = select(self.distribution, tuple(indices[:, first:stop]))
        if selection is None:
            raise IndexError("an index array has changed during a write of the batch, and is now out of bounds")
        begin(self, selection, values[first:stop], form)
        first = stop
    return 0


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
