"""Flattened datatypes, cut into fragments that are gathered, scattered and operated on.

Everything that moves non-contiguous data walks a `Cursor` over a `Span`, and handles one `Fragment` at a time.
"""

cimport cython
from libc.stdint cimport INT64_MAX, INT64_MIN

cdef extern from "osc_rdma/_datatypes/kernels.h" nogil:
    ctypedef struct Kernel "osc_kernel":
        void (*contiguous)(char *target, const char *source, i64 count) noexcept nogil
        void (*indexed)(char *base, const i64 *offsets, const char *source, char *result, i64 count) noexcept nogil
    const Kernel kernels "osc_kernels"[1][1]
    const uint8_t type_sizes "osc_type_sizes"[1]
    int osc_allows(Operator operator)
    void reduce_pairs "osc_reduce_pairs"(Operator operator, char *target, const char *source, i64 count)
    void swap_if_equal "osc_swap_if_equal"(char *target, const char *source, const char *compare, char *result, i64 n)

cdef enum:
    BOUNCE = 16384  # bytes of packed data kept on the stack


@cython.final
cdef class Layout:
    """Where the bytes of one item of a datatype lie, and what they are."""

    @staticmethod
    def of_runs(const i64[:, ::1] runs, i64 extent, tuple element, signature):
        """Each row of `runs` is offset, length, count and stride, with positive lengths and counts."""
        cdef Layout layout = Layout.__new__(Layout)
        cdef i64 size = 0, index
        for index in range(runs.shape[0]):
            size += runs[index, 1] * runs[index, 2]
        layout.shape.runs = <const Run *>&runs[0, 0] if size else NULL
        layout.shape.dense = runs.shape[0] == 1 and runs[0, 2] == 1 and size == extent
        describe(layout, runs.shape[0], size, extent, element)
        layout.storage, layout.signature = runs, signature
        return layout

    @staticmethod
    def of_offsets(const i64[::1] offsets, i64 length, tuple element):
        """Blocks of `length` bytes at `offsets`, which may repeat."""
        cdef Layout layout = Layout.__new__(Layout)
        layout.shape.offsets = &offsets[0] if offsets.shape[0] else NULL
        describe(layout, offsets.shape[0], offsets.shape[0] * length, 0, element)
        layout.storage = offsets
        return layout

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


cdef int describe(Layout layout, i64 blocks, i64 size, i64 extent, tuple element) except -1:
    cdef Shape *shape = &layout.shape
    cdef Fragment whole = Fragment(0, size, blocks, shape.runs, shape.offsets)
    shape.blocks, shape.size, shape.extent = blocks, size, extent
    shape.element.type, shape.element.index = element
    if size and not bounds(&whole, &shape.low, &shape.high):
        raise OverflowError("the datatype reaches past 64 bits")
    return 0


cdef bint allows(Operator operator) noexcept nogil:
    return osc_allows(operator)


cdef i64 element_size(Operator operator) noexcept nogil:
    return type_sizes[operator.type] + type_sizes[operator.index]


cdef i64 element_budget(Operator operator, const Span *target, i64 budget) noexcept nogil:
    """The most bytes, up to `budget`, for which a fragment of `target` ends with a whole element."""
    cdef i64 size = element_size(operator)
    if operator.index != TYPE_NONE and target.shape:
        # A pair may have a hole, so the limit on runs must not be what ends the fragment.
        budget = min(budget, size * (MAX_RUNS // 2 - 2))
    return budget - budget % size


cdef void advance(Cursor *cursor, i64 budget, Fragment *fragment, Run *runs, i64 most_runs) noexcept nogil:
    """Describe the next bytes, `budget` at most, in `fragment`. It may point into `runs`."""
    budget = min(budget, cursor.left)
    fragment.address = cursor.address
    fragment.blocks = 0
    fragment.runs = NULL
    fragment.offsets = NULL
    if cursor.shape == NULL:
        fragment.bytes = budget
        cursor.address += budget
    elif cursor.shape.offsets:
        advance_offsets(cursor, budget, fragment, most_runs * (MAX_OFFSETS // MAX_RUNS))
    else:
        advance_runs(cursor, budget, fragment, runs, most_runs)
    cursor.left -= fragment.bytes


cdef inline void advance_offsets(Cursor *cursor, i64 budget, Fragment *fragment, i64 most) noexcept nogil:
    cdef i64 length = cursor.shape.size // cursor.shape.blocks
    if cursor.done == 0 and budget >= length:
        fragment.offsets = cursor.shape.offsets + cursor.block
        fragment.blocks = min(budget // length, most)
        fragment.bytes = fragment.blocks * length
        cursor.block += fragment.blocks
        return
    fragment.address += cursor.shape.offsets[cursor.block] + cursor.done
    fragment.bytes = min(budget, length - cursor.done)
    cursor.done += fragment.bytes
    if cursor.done == length:
        cursor.done = 0
        cursor.block += 1


cdef inline i64 take_whole(const Run *runs, i64 most, i64 shift, Run *pieces, i64 *budget) noexcept nogil:
    """Copy runs while some of the budget would remain, and return how many."""
    cdef i64 count = 0, left = budget[0]
    while count < most and runs[count].length * runs[count].count < left:
        left -= runs[count].length * runs[count].count
        pieces[count] = runs[count]
        pieces[count].offset += shift
        count += 1
    budget[0] = left
    return count


cdef inline void advance_runs(Cursor *cursor, i64 budget, Fragment *fragment, Run *runs, i64 most) noexcept nogil:
    cdef const Shape *shape = cursor.shape
    cdef const Run *run
    cdef Run *piece = runs
    cdef i64 left = budget
    cdef i64 count
    while left and piece < runs + most:
        if not (cursor.done or cursor.block):  # the item's last run is left to the general case, which moves on
            count = take_whole(&shape.runs[cursor.run], min(shape.blocks - 1 - cursor.run, runs + most - 1 - piece),
                               cursor.address - fragment.address, piece, &left)
            cursor.run, piece = cursor.run + count, piece + count
        run = &shape.runs[cursor.run]
        piece[0] = run[0]
        piece.offset += cursor.address - fragment.address + cursor.block * run.stride + cursor.done
        if cursor.done or left < run.length:
            piece.length, piece.count = min(left, run.length - cursor.done), 1
            cursor.done += piece.length
            if cursor.done == run.length:
                cursor.done = 0
                cursor.block += 1
        elif shape.blocks == 1 and run.count == 1:  # the items themselves are the run
            piece.count, piece.stride = left // run.length, shape.extent
            cursor.address += piece.count * shape.extent
        else:
            piece.count = run.count - cursor.block
            if piece.count * run.length > left:
                piece.count = left // run.length
            cursor.block += piece.count
        left -= piece.length * piece.count
        piece += 1
        if cursor.block == run.count:
            cursor.block = 0
            cursor.run += 1
            if cursor.run == shape.blocks:
                cursor.run = 0
                cursor.address += shape.extent
    fragment.runs = runs
    fragment.blocks = piece - runs
    fragment.bytes = budget - left


cdef bint bounds(const Fragment *fragment, i64 *low, i64 *high) noexcept nogil:
    """Find the addresses that a fragment touches. False if it is malformed: it may come from a message."""
    cdef i64 first = INT64_MAX, last = INT64_MIN, total = 0, index, size, end
    cdef const Run *run
    if fragment.blocks == 0:
        first, last = 0, fragment.bytes
    elif fragment.offsets:
        for index in range(fragment.blocks):
            first, last = min(first, fragment.offsets[index]), max(last, fragment.offsets[index])
        if fragment.bytes % fragment.blocks or add_overflows(last, fragment.bytes // fragment.blocks, &last):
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
        if total != fragment.bytes:
            return False
    return not (add_overflows(fragment.address, first, low) or add_overflows(fragment.address, last, high))


cdef void copy_in_steps(char *to, const char *source, i64 size) noexcept nogil:
    cdef i64 step = size if source < to < source + size else VECTOR_COPY, done = 0
    while done < size:
        memmove(to + done, source + done, min(step, size - done))
        done += step


cdef inline char *stepped(const char *address, i64 step) noexcept nogil:
    return <char *>(<i64>address + step)  # past the last block this may be no address at all


cdef inline void copy_fixed(char *to, i64 to_step, const char *source, i64 step, i64 size, i64 count) noexcept nogil:
    while count >= 4:
        memcpy(to, source, size)
        memcpy(to + to_step, source + step, size)
        memcpy(to + 2 * to_step, source + 2 * step, size)
        memcpy(to + 3 * to_step, source + 3 * step, size)
        to, source, count = stepped(to, 4 * to_step), stepped(source, 4 * step), count - 4
    while count:
        memcpy(to, source, size)
        to, source, count = stepped(to, to_step), stepped(source, step), count - 1


cdef inline void copy_ends(char *to, i64 to_step, const char *source, i64 step, i64 size, i64 count,
                           i64 end) noexcept nogil:
    """Blocks of up to twice `end` bytes, as their two ends. With a constant `end`, this makes no call."""
    while count:
        memmove(to, source, end)
        memmove(to + size - end, source + size - end, end)
        to, source, count = stepped(to, to_step), stepped(source, step), count - 1


cdef void copy_strided(char *to, i64 to_step, const char *source, i64 step, i64 size, i64 count) noexcept nogil:
    cdef i64 index
    if size == 8:
        copy_fixed(to, to_step, source, step, 8, count)
    elif size == 4:
        copy_fixed(to, to_step, source, step, 4, count)
    elif size == 16:
        copy_fixed(to, to_step, source, step, 16, count)
    elif size == 2:
        copy_fixed(to, to_step, source, step, 2, count)
    elif size == 1:
        copy_fixed(to, to_step, source, step, 1, count)
    elif 16 < size <= 32:
        copy_ends(to, to_step, source, step, size, count, 16)
    elif 8 < size < 16:
        copy_ends(to, to_step, source, step, size, count, 8)
    elif 4 < size < 8:
        copy_ends(to, to_step, source, step, size, count, 4)
    elif size == 3:
        copy_ends(to, to_step, source, step, size, count, 2)
    else:
        for index in range(count):
            copy(to + index * to_step, source + index * step, size)


cdef inline void move(const Fragment *fragment, i64 shift, char *packed, bint outward) noexcept nogil:
    cdef i64 base = fragment.address + shift, index, length
    cdef const Run *run
    cdef char *block
    if fragment.blocks == 0:
        copy(<char *>base if outward else packed, packed if outward else <char *>base, fragment.bytes)
    elif fragment.offsets:
        length = fragment.bytes // fragment.blocks
        for index in range(fragment.blocks):
            block = <char *>(base + fragment.offsets[index])
            copy(block if outward else packed, packed if outward else block, length)
            packed += length
    else:
        for index in range(fragment.blocks):
            run = &fragment.runs[index]
            block = <char *>(base + run.offset)
            if run.count == 1:
                copy(block if outward else packed, packed if outward else block, run.length)
            elif outward:
                copy_strided(block, run.stride, packed, run.length, run.length, run.count)
            else:
                copy_strided(packed, run.length, block, run.stride, run.length, run.count)
            packed += run.length * run.count


cdef void gather(const Fragment *fragment, i64 shift, char *packed) noexcept nogil:
    move(fragment, shift, packed, False)


cdef void scatter(const Fragment *fragment, i64 shift, const char *packed) noexcept nogil:
    move(fragment, shift, <char *>packed, True)


cdef void walk(Cursor *cursor, char *packed, i64 size, bint outward) noexcept nogil:
    cdef Run[MAX_RUNS] runs
    cdef Fragment fragment
    while size:
        advance(cursor, size, &fragment, runs, MAX_RUNS)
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


cdef inline bint are_alike(const Fragment *first, const Fragment *second) noexcept nogil:
    cdef i64 index
    if first.runs == NULL or second.runs == NULL or first.blocks != second.blocks:
        return False
    for index in range(first.blocks):
        if first.runs[index].length != second.runs[index].length or first.runs[index].count != second.runs[index].count:
            return False
    return True


cdef void copy_some(Cursor *writer, Cursor *reader) noexcept nogil:
    """Block by block where both sides have the same blocks, as halos do; otherwise through packed bytes."""
    cdef char[BOUNCE] bounce
    cdef Run[MAX_RUNS] reads, writes
    cdef Fragment source, to
    cdef i64 index
    cdef char *block
    advance(reader, BOUNCE, &source, reads, MAX_RUNS)
    advance(writer, source.bytes, &to, writes, MAX_RUNS)
    if not are_alike(&source, &to):
        gather(&source, 0, bounce)
        scatter(&to, 0, bounce)
        unpack(writer, bounce + to.bytes, source.bytes - to.bytes)
        return
    for index in range(to.blocks):
        block = <char *>(to.address + writes[index].offset)
        if writes[index].count == 1:
            copy(block, <char *>(source.address + reads[index].offset), writes[index].length)
        else:
            copy_strided(block, writes[index].stride, <char *>(source.address + reads[index].offset),
                         reads[index].stride, writes[index].length, writes[index].count)


cdef void copy_span(const Span *to, i64 to_shift, const Span *source, i64 source_shift) noexcept nogil:
    """Copy between spans of equally many bytes."""
    cdef Cursor writer, reader
    cdef i64 size, index
    rewind(&writer, to)
    rewind(&reader, source)
    writer.address += to_shift
    reader.address += source_shift
    if source.shape == NULL:
        unpack(&writer, <char *>reader.address, to.bytes)
    elif to.shape == NULL:
        pack(&reader, <char *>writer.address, to.bytes)
    elif to.shape.offsets and source.shape.offsets and to.shape.blocks == source.shape.blocks:
        size = to.bytes // to.shape.blocks
        for index in range(to.shape.blocks):
            copy(<char *>(writer.address + to.shape.offsets[index]),
                 <char *>(reader.address + source.shape.offsets[index]), size)
    else:
        while reader.left:
            copy_some(&writer, &reader)


cdef void operate_block(Operator operator, char *target, Operands operands, i64 size) noexcept nogil:
    cdef i64 element = element_size(operator), at = 0
    if operator.op == OP_SWAP_IF_EQUAL:
        while at < size:
            swap_if_equal(target + at, operands.source + at, operands.compare + at, operands.result + at, element)
            at += element
        return
    if operands.result:
        copy(operands.result, target, size)
    if operator.op < OP_MINLOC:
        if size == element:
            kernels[operator.type][operator.op].indexed(target, &at, operands.source, NULL, 1)
        else:
            kernels[operator.type][operator.op].contiguous(target, operands.source, size // element)
    elif operator.op == OP_REPLACE:
        copy(target, operands.source, size)
    elif operator.op != OP_NO_OP:
        reduce_pairs(operator, target, operands.source, size // element)


cdef inline void step_over(Operands *operands, i64 size) noexcept nogil:
    if operands.source:
        operands.source += size
    if operands.compare:
        operands.compare += size
    if operands.result:
        operands.result += size


cdef void operate_offsets(Operator operator, const Fragment *fragment, i64 shift, Operands operands) noexcept nogil:
    cdef i64 base = fragment.address + shift, length = fragment.bytes // fragment.blocks, index
    if operator.op < OP_MINLOC and length == element_size(operator):
        kernels[operator.type][operator.op].indexed(
            <char *>base, fragment.offsets, operands.source, operands.result, fragment.blocks)
        return
    for index in range(fragment.blocks):
        operate_block(operator, <char *>(base + fragment.offsets[index]), operands, length)
        step_over(&operands, length)


cdef void operate(Operator operator, const Fragment *fragment, i64 shift, Operands operands) noexcept nogil:
    """Accumulate into a fragment of whole elements. Blocks at listed offsets are taken in order, as they may repeat."""
    cdef char[BOUNCE] bounce
    cdef Shape shape
    cdef Cursor reader, writer
    cdef i64 size, index, block, address
    cdef const Run *run
    if fragment.blocks == 0:
        operate_block(operator, <char *>(fragment.address + shift), operands, fragment.bytes)
    elif fragment.offsets:
        operate_offsets(operator, fragment, shift, operands)
    elif goes_by_block(fragment, element_size(operator)):
        for index in range(fragment.blocks):
            run = &fragment.runs[index]
            for block in range(run.count):
                address = fragment.address + shift + run.offset + block * run.stride
                operate_block(operator, <char *>address, operands, run.length)
                step_over(&operands, run.length)
    else:
        shape.runs, shape.offsets, shape.blocks, shape.extent = fragment.runs, NULL, fragment.blocks, 0
        reader = Cursor(&shape, fragment.address + shift, fragment.bytes, 0, 0, 0)
        writer = reader
        while reader.left:
            size = min(reader.left, BOUNCE - BOUNCE % element_size(operator))
            pack(&reader, bounce, size)
            operate_block(operator, bounce, operands, size)
            if operator.op != OP_NO_OP:
                unpack(&writer, bounce, size)
            step_over(&operands, size)


cdef inline bint goes_by_block(const Fragment *fragment, i64 element) noexcept nogil:
    """Whether a kernel call for each block beats gathering the blocks first, and is possible."""
    cdef i64 index
    cdef const Run *run
    for index in range(fragment.blocks):
        run = &fragment.runs[index]
        if (run.length < 256 and run.count > 1) or (run.length != element and run.length % element):
            return False
    return True
