"""Get many contiguous pieces of any size: by copies from mapped owners, and by one transfer from each other."""

from cpython.ref cimport PyObject
from libc.stdint cimport INT64_MAX
from libc.string cimport memset

from osc_rdma._data.batch cimport Batch, Group, enter, sort_entry
from osc_rdma._datatypes.layout cimport Run, Shape, Span, copy, place
from osc_rdma._system.atomics cimport prefetch
from osc_rdma._transports.transfer cimport GET, Transfer, describe_bytes

cdef enum:
    ALONE_FROM = 65536   # bytes, from which a piece is a transfer of its own: a contiguous one needs no packing
    HOLD_GIL = 1048576   # bytes; larger copies let other threads run
    AHEAD = 6            # pieces between a prefetch and its copy
    PREFETCHED = 256     # bytes of each; the processor foresees the rest


cdef int get_pieces(Access access, int ranks, Piece *pieces, i64 count, object held) except -1:
    """`held` keeps their destinations."""
    cdef i64 index, listed = 0, copied = 0
    cdef int owner = -1
    cdef char *memory = NULL
    cdef Piece *piece
    cdef Transfer transfer
    cdef Batch batch = None  # its entries' offsets are the numbers of pieces, and it has two runs for each
    for index in range(count):
        piece = &pieces[index]
        piece.mapped = NULL
        if piece.size and piece.owner != owner:
            owner, memory = piece.owner, access.memory_of(piece.owner)
        if piece.size and memory:
            piece.mapped = memory + piece.offset
            copied += piece.size
        elif piece.size >= ALONE_FROM:
            describe_bytes(&transfer, GET, piece.offset, <i64>piece.to, piece.size, <PyObject *>held)
            access.start(owner, &transfer)
        elif piece.size:
            if batch is None:
                batch = Batch.__new__(Batch, count - index, 2 * sizeof(Run) // sizeof(i64), ranks, held)
            batch.entries[listed] = enter(batch, owner, index)
            listed += 1
    if listed:
        get_listed(access, pieces, batch, listed)
    if copied > HOLD_GIL:
        with nogil:
            copy_mapped(pieces, count)
    elif copied:
        copy_mapped(pieces, count)
    return 0


cdef void copy_mapped(const Piece *pieces, i64 count) noexcept nogil:
    cdef i64 index, line
    cdef const Piece *coming
    for index in range(-AHEAD, count):
        coming = &pieces[min(index + AHEAD, count - 1)]
        if coming.mapped:
            for line in range(0, min(coming.size, <i64>PREFETCHED), 64):
                prefetch(coming.mapped + line)
        if index >= 0 and pieces[index].mapped:
            copy(pieces[index].to, pieces[index].mapped, pieces[index].size)


cdef int get_listed(Access access, const Piece *pieces, Batch batch, i64 count) except -1:
    cdef Run *remote = <Run *>batch.places
    cdef Run *local = remote + count
    cdef i64 index, to
    cdef const Piece *piece
    cdef const Group *group
    cdef Transfer transfer
    batch.list_groups(access.rank)
    for index in range(count):
        piece, to = &pieces[batch.entries[index].offset], sort_entry(&batch.entries[index], batch.counts, batch.offsets)
        remote[to] = Run(piece.offset, piece.size, 1, 0)
        local[to] = Run(<i64>piece.to, piece.size, 1, 0)
    for index in range(batch.owners):
        group = &batch.groups[index]
        describe_bytes(&transfer, GET, 0, 0, 0, <PyObject *>batch)
        cover_runs(&transfer.target, &batch.shapes[2 * index], remote + group.first, group.count)
        cover_runs(&transfer.result, &batch.shapes[2 * index + 1], local + group.first, group.count)
        transfer.target.owner = <PyObject *>batch
        access.start(group.owner, &transfer)
    return 0


cdef void cover_runs(Span *span, Shape *shape, Run *runs, i64 count) noexcept:
    """Make `span` cover single blocks. Those that follow each other, as the fields of a sample do, are joined."""
    cdef i64 index, last = 0
    memset(shape, 0, sizeof(Shape))
    shape.low = INT64_MAX
    for index in range(count):
        shape.size += runs[index].length
        shape.low = min(shape.low, runs[index].offset)
        shape.high = max(shape.high, runs[index].offset + runs[index].length)
        if index and runs[last].offset + runs[last].length == runs[index].offset:
            runs[last].length += runs[index].length
        elif index:
            last += 1
            runs[last] = runs[index]
    shape.runs, shape.blocks, shape.length = runs, last + 1, runs[0].length
    place(span, 0, shape, 1)
