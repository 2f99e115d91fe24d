"""One launch for a put, a get or an accumulate on device memory, whatever the layouts and wherever the operands lie."""

from libc.string cimport memcpy

from osc_rdma._datatypes.layout cimport Cursor, contiguous, pack, rewind
from osc_rdma._memory.device.streams cimport Work, new_work, pinned
from osc_rdma._memory.device.timeline cimport Job, Side, begin_job, describe


cdef bytearray table_of(Job *job, Side *side, const Span *span, i64 shift):
    """Describe a side, and return its table, or None."""
    cdef bytearray table = None
    cdef i64 room = 0, words = describe(job, side, span, shift, NULL, 0)
    while words < 0:
        room = 4 * room or 2 + span.shape.blocks * (1 if span.shape.offsets else 5)
        table = bytearray(8 * room)
        words = describe(job, side, span, shift, <i64 *><char *>table, room)
    if table is not None:
        del table[8 * words:]
    return table


cdef i64 take_pinned(Stream stream, Work work, i64 size) except -1:
    cdef i64 address
    work.held.append(pinned(stream.gpu, size, &address))
    work.pinned_bytes += size
    return address


cdef int add_side(Stream stream, Work work, Job *job, Side *side, const Span *span, i64 shift) except -1:
    cdef bytearray table = table_of(job, side, span, shift)
    if table is not None:
        side.table = take_pinned(stream, work, len(table))
        memcpy(<void *>side.table, <char *>table, len(table))
    return 0


cdef i64 add_operand(Stream stream, Work work, Job *job, Side *side, const Span *span, bint is_read) except -1:
    """Pinned memory stands in for the host's. Return its address, or 0."""
    cdef Span packed
    cdef Cursor cursor
    if span == NULL or not span.bytes:
        return 0
    if span.owner != NULL and (span.device != 0 or not is_read):
        work.held.append(<object>span.owner)
    if span.device:
        return add_side(stream, work, job, side, span, 0)
    contiguous(&packed, take_pinned(stream, work, span.bytes), span.bytes, NULL)
    if is_read:
        rewind(&cursor, span)
        pack(&cursor, <char *>packed.address, span.bytes)
    describe(job, side, &packed, 0, NULL, 0)
    return packed.address


cdef i64 launch(Stream stream, Operator operator, const Span *target, i64 shift, const Span *source,
                const Span *result, const Span *compare) except -1:
    """Return the ticket. The device must reach the target, `shift` bytes from its addresses. Operands may be null.

    A source in host memory has been read by then. A result there is written when the stream is found to have run.
    """
    cdef Job job
    cdef Side compared = Side(0, 0, 0, 0)
    cdef Work work = new_work(<object>target.owner if target.owner != NULL else None)
    begin_job(&job, operator, target.bytes)
    add_side(stream, work, &job, &job.target, target, shift)
    add_operand(stream, work, &job, &job.source, source, True)
    add_operand(stream, work, &job, &compared, compare, True)
    job.compare, work.packed = compared.address, add_operand(stream, work, &job, &job.result, result, False)
    if work.packed:
        work.result = result[0]
    return stream.add_job(&job, work)


cdef bint is_atomic(Operator operator, const Span *target, i64 shift) except -1:
    """Whether the kernel changes each of these elements by the device's atomics."""
    cdef Job job
    begin_job(&job, operator, target.bytes)
    table_of(&job, &job.target, target, shift)
    return not job.index_size and job.type_size <= min(job.unit, 8)
