"""Transfers on a row of items that is split over the ranks of a domain, with one batch for each owner.

They need no epoch. An index array is taken in chunks that fit the cache. Each is sorted by owner, stably, so that
repeated indices keep their order.
"""

cimport cython
cimport numpy as cnp
from cpython.ref cimport PyObject
from libc.stdint cimport int32_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memset

from osc_rdma._datatypes.layout cimport (
    OP_SWAP_IF_EQUAL, Fragment, Operator, Shape, Span, allows, contiguous, copy, gather, list_blocks, listed_fragment,
    place,
)
from osc_rdma._core.domain cimport Domain, keep_mpi_going, target_of
from osc_rdma._core.target cimport Target, flush
from osc_rdma._core.transfers cimport perform
from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.endpoint cimport ACCUMULATE, GET, PUT, Completion, Transfer

import numpy as np

cnp.import_array()

cdef enum:
    CHUNK = 16384        # indices
    LEAST_A_PEER = 1024  # in a chunk, on average
    BUCKETS = 1024

SWAP_IF_EQUAL = OP_SWAP_IF_EQUAL


def is_defined(int op, int type):
    return allows(Operator(op, type, 0))


cdef struct Entry:
    # An index: the `turn`-th of its chunk that goes to `owner`.
    i64 offset
    int32_t owner, turn


@cython.final
@cython.internal
cdef class Batch:
    """One chunk, sorted. Endpoints hold it, and through it the local arrays, until its transfers are complete."""

    cdef object arrays
    cdef Shape *shapes   # of each owner: the target's, and the local one
    cdef i64 *borders    # between the owners' parts of the next two, from zero on
    cdef i64 *offsets    # in the owner's memory
    cdef i64 *places     # in the local arrays; or the source itself, packed, if `carries_values`
    cdef Entry *entries  # unsorted

    def __cinit__(self, i64 count, i64 ranks, arrays):
        self.arrays = arrays
        self.shapes = <Shape *>malloc(2 * ranks * sizeof(Shape) + (ranks + 1) * 8 + count * (16 + sizeof(Entry)))
        if self.shapes == NULL:
            raise MemoryError(f"no memory to sort {count} indices")
        self.borders = <i64 *>(self.shapes + 2 * ranks)
        self.offsets = self.borders + ranks + 1
        self.places = self.offsets + count
        self.entries = <Entry *>(self.places + count)
        memset(self.borders, 0, (ranks + 1) * 8)

    def __dealloc__(self):
        free(self.shapes)


@cython.final
cdef class Rows:
    """Rank r's memory holds the items `starts[r]` to `starts[r + 1]`, of `unit` bytes each."""

    cdef Domain domain
    cdef const i64[::1] starts
    cdef const int32_t[::1] first_owners  # of each bucket of items
    cdef i64 count, unit
    cdef int shift                        # from an item to its bucket

    def __init__(self, Domain domain not None, starts, i64 unit):
        self.domain, self.starts, self.count, self.unit = domain, starts, starts[len(starts) - 1], unit
        while self.count >> self.shift > BUCKETS + 4 * domain.size:
            self.shift += 1
        firsts = np.arange(0, self.count, <i64>1 << self.shift)
        self.first_owners = (np.searchsorted(starts, firsts, "right") - 1).astype(np.int32)

    def begin(self, where, i64 length, cnp.ndarray source, cnp.ndarray result, tuple operator=None,
              cnp.ndarray compare=None, Completion completion=None):
        """Begin a put, a get, or with `operator` (its number, and the type's) an accumulate.

        `where` is an array of items, with NumPy's negative indices, at each of which `length` bytes of one rank begin;
        or one item, whose `length` bytes may go on into later ranks. The arrays are packed; without a result, the
        source may be a single block that serves for all. With `compare`, `where` must be an array.
        Without a `completion`, the transfers are complete on return.
        """
        cdef Domain domain = self.domain
        domain.require_open()
        keep_mpi_going(domain)
        domain.require_open()  # again, since other threads may have run
        cdef Transfer transfer
        memset(&transfer, 0, sizeof(transfer))
        transfer.kind = ACCUMULATE if operator else GET if source is None else PUT
        transfer.completion = NULL if completion is None else <PyObject *>completion
        if operator:
            transfer.operator = Operator(operator[0], operator[1], 0)
        arrays = source, result, compare
        cover(&transfer.source, source, arrays)
        cover(&transfer.result, result, arrays)
        if compare is not None:
            transfer.compare = <char *>cnp.PyArray_DATA(compare)
        if isinstance(where, cnp.ndarray):
            self.in_chunks(domain, &transfer, where, length)
        elif length:
            self.in_a_row(domain, &transfer, where, length)
        if completion is None:
            domain.complete_all(False)
            domain.report_all()

    @cython.boundscheck(False)
    @cython.initializedcheck(False)
    cdef int in_a_row(self, Domain domain, const Transfer *whole, i64 item, i64 length) except -1:
        cdef Transfer transfer
        cdef int owner = owner_of(&self.starts[0], &self.first_owners[0], self.shift, item)
        cdef i64 done = 0, size
        while done < length:
            size = min(length - done, (self.starts[owner + 1] - item) * self.unit)
            if size:
                transfer = whole[0]
                contiguous(&transfer.target, (item - self.starts[owner]) * self.unit, size, NULL)
                if whole.source.bytes:
                    contiguous(&transfer.source, whole.source.address + done, size, whole.source.owner)
                if whole.result.bytes:
                    contiguous(&transfer.result, whole.result.address + done, size, whole.result.owner)
                perform(domain, target_of(domain, owner), &transfer)
            owner += 1
            item, done = self.starts[owner], done + size
        return 0

    cdef int in_chunks(self, Domain domain, const Transfer *whole, cnp.ndarray where, i64 length) except -1:
        cdef const i64 *indices = <i64 *>cnp.PyArray_DATA(where)
        cdef i64 count = cnp.PyArray_SIZE(where), chunk = max(<i64>CHUNK, <i64>LEAST_A_PEER * domain.size), first = 0
        cdef i64 step = length if whole.result.bytes or whole.source.bytes > length else 0, size
        cdef int turn
        cdef Batch batch
        if not length or (whole.kind != GET and count > chunk):  # a bad index must be found before anything is written
            self.check(indices, count)
        while length and first < count:
            size = min(chunk, count - first)
            batch = Batch.__new__(Batch, size, domain.size, <object>whole.source.owner)
            self.count_owners(batch, indices + first, size)
            if carries_values(whole, length):
                sort_values(batch, size, <char *>whole.source.address + first * step, step, length)
            else:
                sort_places(batch, size, first * step, step)
            for turn in range(1, domain.size + 1):  # each rank begins elsewhere, and copies its own part last
                send(domain, (domain.rank + turn) % domain.size, batch, whole, length, first > 0)
            first += size
        return 0

    cdef int check(self, const i64 *indices, i64 count) except -1:
        cdef i64 items = self.count, at
        for at in range(count):
            if <uint64_t>(indices[at] + items) >= 2 * <uint64_t>items:
                self.refuse(indices[at])
        return 0

    cdef int refuse(self, i64 index) except -1:
        raise IndexError(f"index {index} is out of bounds for axis 0 with size {self.count}")

    @cython.boundscheck(False)
    cdef int count_owners(self, Batch batch, const i64 *indices, i64 count) except -1:
        """Fill the batch's entries and borders."""
        cdef const i64 *starts = &self.starts[0]
        cdef const int32_t *first_owners = &self.first_owners[0]
        cdef i64 *counts = batch.borders + 1
        cdef Entry *entries = batch.entries
        cdef i64 items = self.count, unit = self.unit, at, item, turn
        cdef int owner, shift = self.shift
        for at in range(count):
            item = indices[at]
            item += items & (item >> 63)
            if <uint64_t>item >= <uint64_t>items:
                self.refuse(indices[at])
            owner = owner_of(starts, first_owners, shift, item)
            turn = counts[owner]
            entries[at], counts[owner] = Entry((item - starts[owner]) * unit, owner, turn), turn + 1
        for owner in range(self.domain.size):
            counts[owner] += batch.borders[owner]
        return 0


cdef inline bint carries_values(const Transfer *whole, i64 length) noexcept:
    """Values no larger than their places are sorted instead of those, which saves a pass."""
    return whole.kind == ACCUMULATE and not whole.result.bytes and length <= <i64>sizeof(i64)


cdef inline i64 sort_offset(Entry entry, const i64 *borders, i64 *offsets) noexcept:
    # No step depends on a store of the one before, as it would with a running count for each owner.
    cdef i64 to = borders[entry.owner] + entry.turn
    offsets[to] = entry.offset
    return to


cdef void sort_places(Batch batch, i64 count, i64 first, i64 step) noexcept:
    cdef i64 at
    for at in range(count):
        batch.places[sort_offset(batch.entries[at], batch.borders, batch.offsets)] = first + at * step


cdef void sort_values(Batch batch, i64 count, const char *values, i64 step, i64 length) noexcept:
    cdef const Entry *entries = batch.entries  # in registers: a copy of bytes could change any field
    cdef const i64 *borders = batch.borders
    cdef i64 *offsets = batch.offsets
    cdef char *packed = <char *>batch.places
    cdef i64 at
    for at in range(count):
        copy(packed + sort_offset(entries[at], borders, offsets) * length, values + at * step, length)


cdef inline int owner_of(const i64 *starts, const int32_t *first_owners, int shift, i64 item) noexcept:
    # Few buckets hold a border, so this branch is predicted where those of a bisection would not be.
    cdef int owner = first_owners[item >> shift]
    while item >= starts[owner + 1]:
        owner += 1
    return owner


cdef inline void cover(Span *span, cnp.ndarray array, owner) noexcept:
    if array is None:
        contiguous(span, 0, 0, <PyObject *>owner)
    else:
        contiguous(span, <i64>cnp.PyArray_DATA(array), cnp.PyArray_NBYTES(array), <PyObject *>owner)


cdef int send(Domain domain, int owner, Batch batch, const Transfer *whole, i64 length, bint follows) except -1:
    """Begin the owner's part of the batch, which `follows` another or is the first."""
    cdef i64 first = batch.borders[owner], count = batch.borders[owner + 1] - first
    if not count:
        return 0
    cdef Target target = target_of(domain, owner)
    if whole.kind == PUT and not target.mapped:  # only copies on mapped memory happen in order
        count = keep_last(batch.offsets + first, batch.places + first, count)
        if follows:
            flush(target, False)
    cdef Transfer transfer = whole[0]
    cdef Shape *blocks = &batch.shapes[2 * owner]
    cdef Shape *local = blocks + 1
    cdef Fragment compared = listed_fragment(<i64>whole.compare, count * length, batch.places + first, count)
    list_blocks(blocks, batch.offsets + first, count, length, target.size)
    list_blocks(local, batch.places + first, count, length, max(whole.source.bytes, whole.result.bytes))
    place(&transfer.target, 0, blocks, 1)
    if carries_values(whole, length):
        contiguous(&transfer.source, <i64>batch.places + first * length, count * length, NULL)
    elif whole.source.bytes:
        place(&transfer.source, whole.source.address, local, 1)
    if whole.result.bytes:
        place(&transfer.result, whole.result.address, local, 1)
    if whole.compare:
        packed = bytearray(compared.bytes)
        gather(&compared, 0, packed)
        transfer.compare, batch.arrays = packed, (batch.arrays, packed)
    transfer.source.owner = transfer.result.owner = <PyObject *>batch
    return perform(domain, target, &transfer)


cdef i64 keep_last(i64 *offsets, i64 *places, i64 count) except -1:
    """Leave one entry for each offset, with the last of its places. Return how many there are."""
    cdef int bits = 1
    while <i64>1 << bits < 4 * count:
        bits += 1
    cdef bytearray memory = bytearray(sizeof(int32_t) << bits)
    cdef int32_t *table = <int32_t *><char *>memory  # open addressing; an entry's number plus one
    cdef i64 kept = 0, at, slot
    for at in range(count):
        slot = (<uint64_t>offsets[at] * <uint64_t>0x9e3779b97f4a7c15ULL) >> (64 - bits)
        while table[slot] and offsets[table[slot] - 1] != offsets[at]:
            slot = (slot + 1) & ((<i64>1 << bits) - 1)
        if not table[slot]:
            offsets[kept] = offsets[at]
            kept += 1
            table[slot] = kept
        places[table[slot] - 1] = places[at]
    return kept
