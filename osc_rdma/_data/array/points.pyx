"""Transfers of picked points, with one batch of equal blocks for each owner. This module needs no MPI.

The blocks are taken in chunks that fit the cache. Each is sorted by owner, stably, so that repeated points keep their
order. The first half of a batch's `places` has the sorted blocks' places in the local arrays; or the source itself,
packed, if `carries_values`. Its entries come in *passes* over the points that have the same indices on the other axes,
and the second half has the place of each pass's first entry.
"""

from cpython.ref cimport PyObject
from libc.stdint cimport int32_t, uint64_t

from osc_rdma._data.array.distribution cimport MOST_AXES, Axis, from_start, padded_index, padded_length, part_of
from osc_rdma._data.array.selection cimport Along, Share, first_shares, next_shares
from osc_rdma._data.batch cimport Batch, Entry, enter, sort_entry
from osc_rdma._datatypes.layout cimport Fragment, Shape, contiguous, copy, gather, list_blocks, listed_fragment, place
from osc_rdma._transports.transfer cimport APPLY, PUT


cdef struct Walk:
    # A position among the blocks of some shares. A block holds all that those have of the axes from `inner` on.
    const Axis *axes
    const Along *along
    Share[MOST_AXES] shares
    i64[MOST_AXES] at  # within each share
    i64 point
    i64 left           # blocks
    i64 length         # of a block
    int ndim, inner


cdef int start_points(Access access, Selection selection, const Transfer *whole) except -1:
    """`whole` has the packed arrays, and the selection is not empty."""
    cdef int ranks = selection.distribution.ranks, number
    cdef i64 chunk = chunk_for(ranks), count
    cdef Batch batch
    cdef Walk walk
    walk.axes, walk.along, walk.ndim = selection.distribution.axes, selection.along, selection.distribution.ndim
    first_shares(selection, walk.shares)
    while True:
        begin_walk(&walk, selection)
        while walk.left:
            count = min(chunk, walk.left)
            access.hold(count * BYTES_A_BLOCK)
            batch = Batch.__new__(Batch, count, 2, ranks, <object>whole.source.owner)
            sort(batch, count, &walk, selection, whole, access.rank)
            for number in range(batch.owners):
                send(access, selection, batch, number, whole, walk.length)
        if not next_shares(selection, walk.shares):
            return 0


cdef void begin_walk(Walk *walk, Selection selection) noexcept:
    """Make the blocks as long as both the owners' memory and the packed values allow."""
    cdef i64 step = selection.distribution.itemsize  # of the next axis, in an owner's memory
    cdef int axis
    walk.inner, walk.length, walk.point, walk.left = walk.ndim, step, 0, selection.points
    while walk.inner:
        axis = walk.inner - 1
        if walk.along[axis].picks or walk.along[axis].step != 1 or not step == walk.along[axis].stride == walk.length:
            break
        walk.inner, walk.length = axis, walk.length * walk.shares[axis].count
        step *= padded_length(&walk.axes[axis], walk.shares[axis].part)
    for axis in range(walk.ndim):
        walk.at[axis] = 0
        if axis < walk.inner:
            walk.left *= walk.shares[axis].count


cdef int sort(Batch batch, i64 count, Walk *walk, Selection selection, const Transfer *whole, int rank) except -1:
    """Fill the batch with the walk's next blocks."""
    cdef i64 *passes = batch.places + count
    cdef i64 first_pass = selection.points - walk.point, done = 0, number = 0, taken
    while done < count:
        taken = min(count - done, selection.points - walk.point)
        if not locate(batch, batch.entries + done, taken, walk, selection, &passes[number]):
            raise IndexError("an index array has changed during the access, and is now out of bounds")
        step_on(walk, taken, selection.points)
        done, number = done + taken, number + 1
    batch.list_groups(rank)
    done = number = 0
    while done < count:
        taken = min(count - done, selection.points if number else first_pass)
        if carries_values(whole, walk.length):
            sort_values(batch, batch.entries + done, taken, <char *>whole.source.address + passes[number],
                        selection.point_stride, walk.length)
        else:
            sort_places(batch, batch.entries + done, taken, batch.counts, passes[number], selection.point_stride)
        done, number = done + taken, number + 1
    return 0


cdef inline void step_on(Walk *walk, i64 count, i64 points) noexcept:
    cdef int axis
    walk.left, walk.point = walk.left - count, walk.point + count
    if walk.point < points:
        return
    walk.point = 0
    for axis in range(walk.inner - 1, -1, -1):
        walk.at[axis] += 1
        if walk.at[axis] < walk.shares[axis].count:
            return
        walk.at[axis] = 0


cdef struct Term:
    # Takes a point's offset past one picked axis, and past the ranges that follow that.
    Axis axis
    const i64 *picks
    i64 scale, shift


cdef bint locate(Batch batch, Entry *entries, i64 count, const Walk *walk, Selection selection, i64 *first) noexcept:
    """Fill the entries of the next pass, and the place of its `first`. False if a pick is out of bounds."""
    cdef Term[MOST_AXES + 1] terms  # the first is for the ranges before any pick
    cdef Term *term = terms
    cdef i64 index, length
    cdef int axis, part, owner = 0
    first[0] = walk.point * selection.point_stride
    term[0] = Term(walk.axes[0], NULL, 1, 0)
    for axis in range(walk.ndim):
        if walk.along[axis].picks:
            term += 1
            term[0] = Term(walk.axes[axis], walk.along[axis].picks + walk.point, 1, 0)
            continue
        part, index = walk.shares[axis].part, walk.shares[axis].first + walk.at[axis]
        owner += part * walk.axes[axis].rank_step
        first[0] += index * walk.along[axis].stride
        index = padded_index(&walk.axes[axis], part, walk.along[axis].start + index * walk.along[axis].step)
        length = padded_length(&walk.axes[axis], part)
        term.scale, term.shift = term.scale * length, term.shift * length + index
    term.scale *= selection.distribution.itemsize
    term.shift *= selection.distribution.itemsize
    if term == terms + 1 and not terms[0].shift:  # the same loop, which the compiler makes anew for rows
        return fill(entries, count, 0, owner, terms, 1, batch)
    return fill(entries, count, terms[0].shift, owner, terms, term - terms, batch)


cdef inline bint fill(Entry *entries, i64 count, i64 first_offset, int first_owner, const Term *terms, int picked,
                      Batch batch) noexcept:
    cdef Term term = terms[1 if picked else 0]
    cdef i64 at, index, offset
    cdef int number, part, owner
    for at in range(count):
        offset, owner = first_offset, first_owner
        for number in range(1, picked + 1):
            if picked > 1:  # or else it stays in registers, which the stores below would otherwise prevent
                term = terms[number]
            index = from_start(&term.axis.parts, term.picks[at])
            if index < 0:
                return False
            part = part_of(&term.axis.parts, index)
            index = offset * padded_length(&term.axis, part) + padded_index(&term.axis, part, index)
            offset = index * term.scale + term.shift
            owner += part * term.axis.rank_step
        entries[at] = enter(batch, owner, offset)
    return True


cdef inline bint carries_values(const Transfer *whole, i64 length) noexcept:
    """Values no larger than their places are sorted instead of those, which saves a pass."""
    return whole.kind == APPLY and not (whole.result.bytes or whole.source.device) and length <= <i64>sizeof(i64)


cdef void sort_places(Batch batch, const Entry *entries, i64 count, const i64 *firsts, i64 first, i64 step) noexcept:
    cdef i64 at
    for at in range(count):
        batch.places[sort_entry(&entries[at], firsts, batch.offsets)] = first + at * step


cdef void sort_values(Batch batch, const Entry *entries, i64 count, const char *values, i64 step, i64 length) noexcept:
    cdef i64 *offsets = batch.offsets  # in registers: a copy of bytes could change any field
    cdef const i64 *counts = batch.counts
    cdef char *packed = <char *>batch.places
    cdef i64 at
    for at in range(count):
        copy(packed + sort_entry(&entries[at], counts, offsets) * length, values + at * step, length)


cdef int send(Access access, Selection selection, Batch batch, int number, const Transfer *whole, i64 length) except -1:
    cdef i64 first = batch.groups[number].first, count = batch.groups[number].count
    cdef int owner = batch.groups[number].owner
    if whole.kind == PUT and access.memory_of(owner) == NULL:  # only copies on mapped memory happen in order
        count = keep_last(batch.offsets + first, batch.places + first, count)
        access.order(owner)
    cdef Transfer transfer = whole[0]
    cdef Shape *blocks = &batch.shapes[2 * number]
    cdef Shape *local = blocks + 1
    cdef Fragment compared = listed_fragment(<i64>whole.compare, count * length, batch.places + first, count)
    list_blocks(blocks, batch.offsets + first, count, length, reach_of(selection, owner))
    list_blocks(local, batch.places + first, count, length, selection.nbytes)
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
    return access.start(owner, &transfer)


cdef i64 reach_of(Selection selection, int owner) noexcept:
    """The bytes of the owner's padded block."""
    cdef const Axis *axes = selection.distribution.axes
    cdef i64 size = selection.distribution.itemsize
    cdef int axis
    for axis in range(selection.distribution.ndim):
        size *= padded_length(&axes[axis], owner // axes[axis].rank_step)
        owner %= axes[axis].rank_step
    return size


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
