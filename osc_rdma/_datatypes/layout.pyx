"""Layouts, cut into fragments that are gathered and scattered.

Everything that moves non-contiguous data walks a `Cursor` over a `Span`, and handles one `Fragment` at a time.
A fragment ends with a whole element if its budget does: leaves hold whole elements, and a pair with a hole is always
two runs of its own. Only offsets may name a block twice, so `advance_compactly` never makes several runs of them.
"""

cimport cython
from libc.stdint cimport INT64_MAX, INT64_MIN
from libc.stdlib cimport free

from osc_rdma._datatypes.copies cimport are_alike, copy_blocks

cdef enum:
    WORTH_LENDING = 32  # blocks; fewer are listed with their neighbours, so that fragments don't get tiny


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Layout:
    """Where the bytes of one item of a datatype lie, and what they are. tree.pyx makes them."""

    def __dealloc__(self):
        free(self.memory)

    @property
    def size(self):
        return self.shape.size

    @property
    def extent(self):
        return self.shape.extent

    def pack(self, i64 address, i64 count, i64 step):
        """The packed bytes of `count` items at `address`, gathered `step` bytes at a time."""
        cdef Span span
        cdef Cursor cursor
        if not place(&span, address, &self.shape, count):
            raise OverflowError("the items reach past 64 bits")
        rewind(&cursor, &span)
        cdef bytearray packed = bytearray(span.bytes)
        while cursor.left:
            pack(&cursor, <char *>packed + span.bytes - cursor.left, min(step, cursor.left))
        return packed


cdef inline const Branch *branch_at(const Shape *shape, i64 position) noexcept nogil:
    """The branch that holds this packed byte."""
    cdef i64 first = 0, last = shape.blocks - 1, middle
    while first < last:
        middle = (first + last + 1) // 2
        if shape.branches[middle].start <= position:
            first = middle
        else:
            last = middle - 1
    return &shape.branches[first]


cdef void descend(Cursor *cursor) noexcept nogil:
    """Find, from the root, the branch to a leaf that begins after the bytes passed."""
    cdef const Shape *shape = cursor.shape
    cdef i64 position = cursor.passed, stride = shape.extent, offset = 0
    cursor.base = 0
    while shape.branches:
        cursor.base += offset + position // shape.size * stride
        position %= shape.size
        cursor.branch = branch_at(shape, position)
        cursor.siblings = shape.branches + shape.blocks - 1 - cursor.branch
        position -= cursor.branch.start
        shape, offset, stride = cursor.branch.shape, cursor.branch.offset, cursor.branch.stride


cdef inline void enter_leaf(Cursor *cursor) noexcept nogil:
    """Go on to the next leaf, if no copy of the last one is left."""
    if cursor.copies:
        return
    if cursor.shape.branches == NULL:
        cursor.leaf, cursor.offset = cursor.shape, 0
        cursor.copies, cursor.step = INT64_MAX, cursor.shape.extent
        return
    if cursor.siblings and cursor.branch[1].shape.branches == NULL:
        cursor.branch += 1
        cursor.siblings -= 1
    else:
        descend(cursor)
    cursor.leaf, cursor.offset = cursor.branch.shape, cursor.base + cursor.branch.offset
    cursor.copies, cursor.step = cursor.branch.count, cursor.branch.stride
    cursor.passed += cursor.copies * cursor.leaf.size


cdef inline void pass_copies(Cursor *cursor, i64 count) noexcept nogil:
    cursor.copies -= count
    cursor.offset += count * cursor.step


cdef inline void pass_runs(Cursor *cursor, i64 count) noexcept nogil:
    cursor.block = 0
    cursor.run += count
    if cursor.run == cursor.leaf.blocks:
        cursor.run = 0
        pass_copies(cursor, 1)


cdef inline void take_run(Cursor *cursor, i64 budget, Run *piece) noexcept nogil:
    """Describe as much of the budget as one run can."""
    cdef Run run = run_at(cursor.leaf, cursor.run)
    piece[0] = run
    piece.offset += cursor.offset + cursor.block * run.stride + cursor.done
    if cursor.done or budget < run.length:
        piece.length, piece.count = min(budget, run.length - cursor.done), 1
        cursor.done += piece.length
        if cursor.done == run.length:
            cursor.done = 0
            cursor.block += 1
    elif cursor.leaf.size == run.length:  # the copies themselves are the run
        piece.count, piece.stride = min(budget // run.length, cursor.copies), cursor.step
        pass_copies(cursor, piece.count)
        if piece.stride == piece.length:
            piece.length, piece.count = piece.length * piece.count, 1
    else:
        piece.count = run.count - cursor.block
        if piece.count * run.length > budget:
            piece.count = budget // run.length
        cursor.block += piece.count
    if cursor.block == run.count:
        pass_runs(cursor, 1)


cdef inline bint can_lend(const Cursor *cursor, i64 budget) noexcept nogil:
    """Whether the next fragment had better point into the leaf's own list."""
    cdef const Shape *leaf = cursor.leaf
    cdef Run run
    if cursor.done or cursor.block:
        return False
    if leaf.offsets or leaf.blocks >= WORTH_LENDING:
        run = run_at(leaf, cursor.run)
        return run.length * run.count <= budget
    if cursor.run or leaf.size == leaf.length or cursor.copies == 1 or budget <= leaf.size:
        return False
    return min(cursor.copies, budget // leaf.size) * leaf.blocks >= WORTH_LENDING


cdef inline void lend(Cursor *cursor, i64 budget, Fragment *fragment, i64 most) noexcept nogil:
    """Take whole copies of the leaf, or else whole entries of its list: `most` at most."""
    cdef const Shape *leaf = cursor.leaf
    cdef i64 blocks = 0, size = 0
    fragment.address += cursor.offset
    fragment.name = leaf.name + cursor.run if leaf.name else 0
    if leaf.runs:
        fragment.runs = leaf.runs + cursor.run
    else:
        fragment.offsets = leaf.offsets + cursor.run
    if cursor.run == 0 and leaf.blocks <= most and leaf.size <= budget:
        fragment.repeats, fragment.step = min(cursor.copies, budget // leaf.size), cursor.step
        fragment.blocks, fragment.bytes = leaf.blocks, fragment.repeats * leaf.size
        pass_copies(cursor, fragment.repeats)
        return
    most = min(most, leaf.blocks - cursor.run)
    if leaf.runs:
        while blocks < most and size + fragment.runs[blocks].length * fragment.runs[blocks].count <= budget:
            size += fragment.runs[blocks].length * fragment.runs[blocks].count
            blocks += 1
    else:
        blocks = min(most, budget // leaf.length)
        size = blocks * leaf.length
    fragment.blocks, fragment.bytes = blocks, size
    pass_runs(cursor, blocks)


cdef inline void list_runs(Cursor *cursor, i64 budget, Fragment *fragment, Run *runs, i64 most,
                           bint until_lending) noexcept nogil:
    cdef i64 blocks = 0, left = budget
    while left and blocks < most:
        enter_leaf(cursor)
        if until_lending and blocks and (cursor.leaf.offsets or can_lend(cursor, left)):
            break
        take_run(cursor, left, &runs[blocks])
        left -= runs[blocks].length * runs[blocks].count
        blocks += 1
    fragment.runs, fragment.blocks, fragment.bytes = runs, blocks, budget - left


cdef void advance(Cursor *cursor, i64 budget, Fragment *fragment, Run *runs, i64 most_runs) noexcept nogil:
    """Describe the next bytes, `budget` at most, in `fragment`: as contiguous, or by `runs` that are taken once."""
    fragment[0] = listed_fragment(cursor.address, min(budget, cursor.left), NULL, 0)
    if cursor.shape:
        list_runs(cursor, fragment.bytes, fragment, runs, most_runs, False)
    else:
        cursor.address += fragment.bytes
    cursor.left -= fragment.bytes


cdef void advance_compactly(Cursor *cursor, i64 budget, Fragment *fragment, Run *runs, bint for_message) noexcept nogil:
    """Like `advance` with room for MAX_RUNS, but the fragment may repeat, have offsets, and point into the shape."""
    cdef i64 most = INT64_MAX
    fragment[0] = listed_fragment(cursor.address, min(budget, cursor.left), NULL, 0)
    if cursor.shape:
        enter_leaf(cursor)
        if for_message:
            most = MAX_RUNS if cursor.leaf.runs else MAX_OFFSETS
        if can_lend(cursor, fragment.bytes):
            lend(cursor, fragment.bytes, fragment, most)
        else:
            list_runs(cursor, fragment.bytes, fragment, runs, MAX_RUNS, True)
    else:
        cursor.address += fragment.bytes
    cursor.left -= fragment.bytes


cdef extern from * nogil:
    """
    /* Only AVX2 has vectors' comparisons of words. The loader picks a clone, as for the kernels. */
    #if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
    __attribute__((target_clones("avx2", "default")))
    #endif
    static void osc_find_extremes(const int64_t *words, int64_t count, int64_t *least, int64_t *most) {
        int64_t low = INT64_MAX, high = INT64_MIN;
        for (int64_t i = 0; i < count; i++) {
            low = words[i] < low ? words[i] : low;
            high = words[i] > high ? words[i] : high;
        }
        *least = low, *most = high;
    }
    """
    void find_extremes "osc_find_extremes"(const i64 *words, i64 count, i64 *least, i64 *most)


cdef bint bounds(const Fragment *fragment, i64 *low, i64 *high) noexcept nogil:
    """Find the addresses that a fragment touches. False if it is malformed: it may come from a message."""
    cdef i64 first = INT64_MAX, last = INT64_MIN, total = 0, index, size, end
    cdef const Run *run
    if fragment.blocks == 0:
        low[0] = fragment.address
        return not add_overflows(fragment.address, fragment.bytes, high)
    if fragment.repeats <= 0 or fragment.bytes % fragment.repeats:
        return False
    cdef i64 once = fragment.bytes // fragment.repeats
    if fragment.offsets:
        find_extremes(fragment.offsets, fragment.blocks, &first, &last)
        if once % fragment.blocks or add_overflows(last, once // fragment.blocks, &last):
            return False
    else:
        for index in range(fragment.blocks):
            run = &fragment.runs[index]
            if (
                run.length <= 0 or run.count <= 0
                or multiply_overflows(run.length, run.count, &size) or add_overflows(total, size, &total)
                or multiply_overflows(run.count - 1, run.stride, &end) or add_overflows(end, run.offset, &end)
                or add_overflows(max(end, run.offset), run.length, &size)
            ):
                return False
            first, last = min(first, end, run.offset), max(last, size)
        if total != once:
            return False
    return not (
        multiply_overflows(fragment.repeats - 1, fragment.step, &end)
        or add_overflows(first, min(end, 0), &first) or add_overflows(fragment.address, first, low)
        or add_overflows(last, max(end, 0), &last) or add_overflows(fragment.address, last, high)
    )


cdef void copy_in_steps(char *to, const char *source, i64 size) noexcept nogil:
    cdef i64 step = size if source < to < source + size else VECTOR_COPY, done = 0
    while done < size:
        memmove(to + done, source + done, min(step, size - done))
        done += step


cdef void gather(const Fragment *fragment, i64 shift, char *packed) noexcept nogil:
    copy_blocks(NULL, <i64>packed, fragment, fragment.address + shift)


cdef void scatter(const Fragment *fragment, i64 shift, const char *packed) noexcept nogil:
    copy_blocks(fragment, fragment.address + shift, NULL, <i64>packed)


cdef void walk(Cursor *cursor, char *packed, i64 size, bint outward) noexcept nogil:
    cdef Run[MAX_RUNS] runs
    cdef Fragment fragment
    while size:
        advance_compactly(cursor, size, &fragment, runs, False)
        size -= fragment.bytes
        if packed == NULL:
            continue
        if outward:
            scatter(&fragment, 0, packed)
        else:
            gather(&fragment, 0, packed)
        packed += fragment.bytes


cdef void pack(Cursor *cursor, char *packed, i64 size) noexcept nogil:
    """Gather the cursor's next `size` bytes; or skip them, if `packed` is null."""
    walk(cursor, packed, size, False)


cdef void unpack(Cursor *cursor, const char *packed, i64 size) noexcept nogil:
    walk(cursor, <char *>packed, size, True)


cdef void copy_some(Cursor *writer, Cursor *reader) noexcept nogil:
    """Block by block where both sides have the same blocks, as halos do; otherwise through packed bytes."""
    cdef char[BOUNCE] bounce
    cdef Run[MAX_RUNS] reads, writes
    cdef Fragment source, to
    advance_compactly(reader, BOUNCE, &source, reads, False)
    advance_compactly(writer, source.bytes, &to, writes, False)
    if are_alike(&source, &to):
        copy_blocks(&to, to.address, &source, source.address)
    else:
        gather(&source, 0, bounce)
        scatter(&to, 0, bounce)
        unpack(writer, bounce + to.bytes, source.bytes - to.bytes)


cdef void copy_span(const Span *to, i64 to_shift, const Span *source, i64 source_shift) noexcept nogil:
    """Copy between spans of equally many bytes."""
    cdef Cursor writer, reader
    rewind(&writer, to)
    rewind(&reader, source)
    writer.address += to_shift
    reader.address += source_shift
    if source.shape == NULL:
        unpack(&writer, <char *>reader.address, to.bytes)
    elif to.shape == NULL:
        pack(&reader, <char *>writer.address, to.bytes)
    else:
        while reader.left:
            copy_some(&writer, &reader)
