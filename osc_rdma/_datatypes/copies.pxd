# The loops that copy a fragment's blocks, for layout.pyx alone. A side that has no fragment is packed.
# Addresses are integers, since past the last block they may be no addresses at all.

from libc.string cimport memcpy

from osc_rdma._datatypes.layout cimport Fragment, Run, copy
from osc_rdma._system.atomics cimport i64

cdef enum:
    RECORD = 256   # bytes: repeats that are no further apart are copied field by field,
    RECORDS = 64   # this many at a time


cdef inline void copy_ends(i64 to, i64 source, i64 size, i64 end) noexcept nogil:
    """A block of up to twice `end` bytes, as its two ends. With a constant `end`, this makes no call."""
    memcpy(<void *>to, <void *>source, end)
    if size != end:
        memcpy(<void *>(to + size - end), <void *>(source + size - end), end)


cdef inline void copy_block(i64 to, i64 source, i64 size) noexcept nogil:
    if 8 <= size <= 16:
        copy_ends(to, source, size, 8)
    elif 16 < size <= 32:
        copy_ends(to, source, size, 16)
    else:
        copy(<void *>to, <void *>source, size)


cdef inline void strided_ends(i64 to, i64 to_step, i64 source, i64 step, i64 size, i64 count, i64 end) noexcept nogil:
    while size == end and count >= 4:
        copy_ends(to, source, end, end)
        copy_ends(to + to_step, source + step, end, end)
        copy_ends(to + 2 * to_step, source + 2 * step, end, end)
        copy_ends(to + 3 * to_step, source + 3 * step, end, end)
        to, source, count = to + 4 * to_step, source + 4 * step, count - 4
    while count:
        copy_ends(to, source, size, end)
        to, source, count = to + to_step, source + step, count - 1


cdef inline void copy_strided(i64 to, i64 to_step, i64 source, i64 step, i64 size, i64 count) noexcept nogil:
    cdef i64 index
    if size == 8:
        strided_ends(to, to_step, source, step, 8, count, 8)
    elif size == 1:
        strided_ends(to, to_step, source, step, 1, count, 1)
    elif size < 4:
        strided_ends(to, to_step, source, step, size, count, 2)
    elif size < 8:
        strided_ends(to, to_step, source, step, size, count, 4)
    elif size < 16:
        strided_ends(to, to_step, source, step, size, count, 8)
    elif size <= 32:
        strided_ends(to, to_step, source, step, size, count, 16)
    elif size <= 64:
        strided_ends(to, to_step, source, step, size, count, 32)
    else:
        for index in range(count):
            copy(<void *>(to + index * to_step), <void *>(source + index * step), size)


cdef inline void listed_ends(i64 to, const i64 *places, i64 source, const i64 *offsets, i64 size, i64 count,
                             i64 end) noexcept nogil:
    cdef i64 index
    if offsets == NULL:
        for index in range(count):
            copy_ends(to + places[index], source + index * size, size, end)
    elif places == NULL:
        for index in range(count):
            copy_ends(to + index * size, source + offsets[index], size, end)
    else:
        for index in range(count):
            copy_ends(to + places[index], source + offsets[index], size, end)


cdef inline void copy_listed(i64 to, const i64 *places, i64 source, const i64 *offsets, i64 size,
                             i64 count) noexcept nogil:
    """In order, since places may repeat."""
    cdef i64 index
    if size == 8:
        listed_ends(to, places, source, offsets, 8, count, 8)
    elif size == 4:
        listed_ends(to, places, source, offsets, 4, count, 4)
    elif size == 1:
        listed_ends(to, places, source, offsets, 1, count, 1)
    elif 16 <= size <= 32:
        listed_ends(to, places, source, offsets, size, count, 16)
    elif 8 < size < 16:
        listed_ends(to, places, source, offsets, size, count, 8)
    elif 4 < size < 8:
        listed_ends(to, places, source, offsets, size, count, 4)
    elif size < 4:
        listed_ends(to, places, source, offsets, size, count, 2)
    else:
        for index in range(count):
            copy(<void *>(to + (places[index] if places else index * size)),
                 <void *>(source + (offsets[index] if offsets else index * size)), size)


cdef inline void copy_runs(i64 to, const Run *writes, i64 source, const Run *reads, i64 count) noexcept nogil:
    cdef const Run *runs = writes if writes else reads
    cdef i64 packed = 0, index, length, to_block, block
    for index in range(count):
        length = runs[index].length
        to_block = to + (writes[index].offset if writes else packed)
        block = source + (reads[index].offset if reads else packed)
        packed += length * runs[index].count
        if runs[index].count == 1:
            copy_block(to_block, block, length)
        else:
            copy_strided(to_block, writes[index].stride if writes else length,
                         block, reads[index].stride if reads else length, length, runs[index].count)


cdef inline void copy_fields(i64 to, const Run *writes, i64 to_step, i64 source, const Run *reads, i64 step,
                             i64 blocks, i64 records) noexcept nogil:
    """Each block of several records in one loop, which then knows its length."""
    cdef const Run *runs = writes if writes else reads
    cdef i64 packed = 0, index, block, to_field, field
    for index in range(blocks):
        for block in range(runs[index].count):
            to_field = to + (writes[index].offset + block * writes[index].stride if writes else packed)
            field = source + (reads[index].offset + block * reads[index].stride if reads else packed)
            copy_strided(to_field, to_step, field, step, runs[index].length, records)
            packed += runs[index].length


cdef inline void copy_blocks(const Fragment *written, i64 to, const Fragment *read, i64 source) noexcept nogil:
    """The blocks lie at their offsets from `to` and from `source`. Two fragments must be alike."""
    cdef const Fragment *either = written if written else read
    if either.blocks == 0:
        copy(<void *>to, <void *>source, either.bytes)
        return
    cdef const Run *writes = written.runs if written else NULL
    cdef const Run *reads = read.runs if read else NULL
    cdef i64 left = either.repeats, once = either.bytes // left, taken
    cdef i64 to_step = written.step if written else once
    cdef i64 step = read.step if read else once
    while left:
        taken = 1
        if either.offsets:
            copy_listed(to, written.offsets if written else NULL, source, read.offsets if read else NULL,
                        once // either.blocks, either.blocks)
        elif left >= 8 and 0 < to_step <= RECORD and 0 < step <= RECORD:
            taken = min(left, <i64>RECORDS)
            copy_fields(to, writes, to_step, source, reads, step, either.blocks, taken)
        else:
            copy_runs(to, writes, source, reads, either.blocks)
        to, source, left = to + taken * to_step, source + taken * step, left - taken


cdef inline bint are_alike(const Fragment *first, const Fragment *second) noexcept nogil:
    """Whether they differ only in where their blocks lie."""
    cdef i64 index
    if first.bytes != second.bytes or first.blocks != second.blocks or first.repeats != second.repeats:
        return False
    if first.runs == second.runs:
        return True
    if first.runs == NULL or second.runs == NULL:
        return False
    for index in range(first.blocks):
        if first.runs[index].length != second.runs[index].length or first.runs[index].count != second.runs[index].count:
            return False
    return True
