"""Get many contiguous pieces of any size: by copies from mapped owners, and by one transfer from each other."""

cimport cython
from cpython.ref cimport PyObject
from libc.stdint cimport INT64_MAX
from libc.stdlib cimport free, malloc
from libc.string cimport memset

from osc_rdma._data.ownership cimport Group, take_turn
from osc_rdma._datatypes.layout cimport Run, Shape, Span, contiguous, copy, place
from osc_rdma._system.atomics cimport prefetch
from osc_rdma._transports.transfer cimport GET, Transfer

cdef enum:
    ALONE_FROM = 65536   # bytes, from which a piece is a transfer of its own: a contiguous one needs no packing
    HOLD_GIL = 1048576   # bytes; larger copies let other threads run
    AHEAD = 6            # pieces between a prefetch and its copy
    PREFETCHED = 256     # bytes of each; the processor foresees the rest


@cython.final
@cython.internal
cdef class Lists:
    """The runs of all owners' transfers. Endpoints hold it, and through it the local arrays."""

    cdef object held
    cdef Group *groups
    cdef Shape *shapes  # two for each owner
    cdef Run *remote
    cdef Run *local

    def __cinit__(self, i64 count, i64 owners, held):
        self.held = held
        self.groups = <Group *>malloc(owners * (sizeof(Group) + 2 * sizeof(Shape)) + 2 * count * sizeof(Run))
        if self.groups == NULL:
            raise MemoryError(f"no memory to sort {count} pieces")
        self.shapes = <Shape *>(self.groups + owners)
        self.remote = <Run *>(self.shapes + 2 * owners)
        self.local = self.remote + count

    def __dealloc__(self):
        free(self.groups)


cdef int get_pieces(Access access, Tally tally, Piece *pieces, i64 count, object held) except -1:
    """`held` keeps their destinations. This changes the pieces: those of mapped owners get addresses and no owner."""
    cdef i64 index, listed = 0, copied = 0
    cdef int owner = -1
    cdef char *memory = NULL
    cdef Piece *piece
    for index in range(count):
        piece = &pieces[index]
        if piece.size and piece.owner != owner:
            owner, memory = piece.owner, access.memory_of(piece.owner)
        if piece.size and memory:
            piece.offset, piece.owner = piece.offset + <i64>memory, -1
            copied += piece.size
        elif piece.size >= ALONE_FROM:
            get_alone(access, piece, held)
            piece.size = 0
        else:
            listed += piece.size > 0
    if listed:
        get_listed(access, tally, pieces, count, Lists(listed, min(listed, tally.ranks), held))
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
        if coming.owner < 0:
            for line in range(0, min(coming.size, <i64>PREFETCHED), 64):
                prefetch(<char *>coming.offset + line)
        if index >= 0 and pieces[index].owner < 0:
            copy(pieces[index].to, <char *>pieces[index].offset, pieces[index].size)


cdef inline void begin_get(Transfer *transfer) noexcept:
    memset(transfer, 0, sizeof(Transfer))
    transfer.kind = GET


cdef int get_alone(Access access, const Piece *piece, object held) except -1:
    cdef Transfer transfer
    begin_get(&transfer)
    contiguous(&transfer.target, piece.offset, piece.size, NULL)
    contiguous(&transfer.result, <i64>piece.to, piece.size, <PyObject *>held)
    transfer.source.owner = <PyObject *>held
    return access.start(piece.owner, &transfer)


cdef int get_listed(Access access, Tally tally, Piece *pieces, i64 count, Lists lists) except -1:
    cdef i64 index, to
    cdef const Group *group
    cdef Transfer transfer
    for index in range(count):
        if pieces[index].size and pieces[index].owner >= 0:
            pieces[index].turn = take_turn(tally, pieces[index].owner)
    cdef int owners = tally.list_groups(lists.groups)
    for index in range(count):
        if pieces[index].size and pieces[index].owner >= 0:
            to = tally.counts[pieces[index].owner] + pieces[index].turn
            lists.remote[to] = Run(pieces[index].offset, pieces[index].size, 1, 0)
            lists.local[to] = Run(<i64>pieces[index].to, pieces[index].size, 1, 0)
    tally.clear()
    for index in range(owners):
        group = &lists.groups[index]
        begin_get(&transfer)
        cover_runs(&transfer.target, &lists.shapes[2 * index], lists.remote + group.first, group.count)
        cover_runs(&transfer.result, &lists.shapes[2 * index + 1], lists.local + group.first, group.count)
        transfer.source.owner = transfer.result.owner = transfer.target.owner = <PyObject *>lists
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
