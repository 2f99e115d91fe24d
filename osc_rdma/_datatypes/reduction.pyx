"""Apply an accumulate's operator to fragments, with the kernels of kernels.c. The caller holds the accumulate lock."""

from libc.stdint cimport uint8_t

from osc_rdma._datatypes.layout cimport (
    BOUNCE, OP_NO_OP, OP_REPLACE, OP_SWAP_IF_EQUAL, TYPE_NONE, Cursor, Run, Shape, copy, cover_fragment, gather, pack,
    rewind, scatter, unpack,
)
from osc_rdma._system.atomics cimport prefetch

cdef extern from "osc_rdma/_datatypes/kernels.h" nogil:
    ctypedef struct Kernel "osc_kernel":
        void (*contiguous)(char *target, const char *source, i64 count) noexcept nogil
        void (*strided)(char *target, i64 stride, const char *source, char *result, i64 count) noexcept nogil
        void (*indexed)(char *base, const i64 *offsets, const char *source, char *result, i64 count) noexcept nogil
        void (*padded)(char *target, const char *source, i64 stride, i64 count) noexcept nogil
    const uint8_t type_sizes "osc_type_sizes"[1]
    const Kernel *kernel_of "osc_kernel_of"(Operator operator)
    void reduce_pairs "osc_reduce_pairs"(Operator operator, char *target, const char *source, i64 count)
    void swap_if_equal "osc_swap_if_equal"(char *target, const char *source, const char *compare, char *result, i64 n)

cdef enum:
    FEW_ELEMENTS = 8   # for which a plain loop is done before a vectorised one has begun
    AHEAD = 4          # blocks at listed offsets, whose cache misses overlap
    PREFETCHED = 512   # bytes of each
    WORTH_A_CALL = 64  # bytes for each call of a kernel; shorter blocks are gathered first


cdef i64 element_size(Operator operator) noexcept nogil:
    return type_sizes[operator.type] + type_sizes[operator.index]


cdef void operate_block(Operator operator, char *target, Operands operands, i64 size) noexcept nogil:
    cdef i64 element = element_size(operator), at = 0
    cdef const Kernel *kernel = kernel_of(operator)
    if operator.op == OP_SWAP_IF_EQUAL:
        while at < size:
            swap_if_equal(target + at, operands.source + at, operands.compare + at, operands.result + at, element)
            at += element
        return
    if operands.result:
        copy(operands.result, target, size)
    if kernel and size == element:
        kernel.strided(target, 0, operands.source, NULL, 1)
    elif kernel:
        kernel.contiguous(target, operands.source, size // element)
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


cdef inline void operate_next(Operator operator, const Kernel *kernel, i64 address, Operands *operands, i64 size,
                              i64 count) noexcept nogil:
    """Take a block of `count` elements, and step over its operands."""
    if kernel and count <= FEW_ELEMENTS:
        kernel.strided(<char *>address, element_size(operator), operands.source, operands.result, count)
    elif kernel and not operands.result:
        kernel.contiguous(<char *>address, operands.source, count)
    else:
        operate_block(operator, <char *>address, operands[0], size)
    step_over(operands, size)


cdef void operate_offsets(Operator operator, const Fragment *fragment, i64 base, Operands *operands) noexcept nogil:
    cdef i64 length = fragment.bytes // fragment.repeats // fragment.blocks, index, line
    cdef i64 count = length // element_size(operator)
    cdef const Kernel *kernel = kernel_of(operator)
    if kernel and count == 1:
        kernel.indexed(<char *>base, fragment.offsets, operands.source, operands.result, fragment.blocks)
        step_over(operands, length * fragment.blocks)
        return
    for index in range(fragment.blocks):
        for line in range(0, min(length, <i64>PREFETCHED) if index + AHEAD < fragment.blocks else 0, 64):
            prefetch(<char *>base + fragment.offsets[index + AHEAD] + line)
        operate_next(operator, kernel, base + fragment.offsets[index], operands, length, count)


cdef void operate_runs(Operator operator, const Fragment *fragment, i64 base, Operands *operands) noexcept nogil:
    cdef const Kernel *kernel = kernel_of(operator)
    cdef const Run *run
    cdef i64 element = element_size(operator), index, block, count
    for index in range(fragment.blocks):
        run = &fragment.runs[index]
        if kernel and run.length == element:
            kernel.strided(<char *>(base + run.offset), run.stride, operands.source, operands.result, run.count)
            step_over(operands, element * run.count)
            continue
        count = run.length // element
        for block in range(run.count):
            operate_next(operator, kernel, base + run.offset + block * run.stride, operands, run.length, count)


cdef void operate_packed(Operator operator, const Fragment *fragment, i64 shift, Operands operands) noexcept nogil:
    cdef char[BOUNCE] bounce
    cdef Shape shape
    cdef Span span
    cdef Cursor reader, writer
    cdef i64 size
    cover_fragment(&span, &shape, fragment)
    span.address += shift
    rewind(&reader, &span)
    rewind(&writer, &span)
    while reader.left:
        size = min(reader.left, element_budget(operator, BOUNCE))
        pack(&reader, bounce, size)
        operate_block(operator, bounce, operands, size)
        unpack(&writer, bounce, size)
        step_over(&operands, size)


cdef void operate(Operator operator, const Fragment *fragment, i64 shift, Operands operands) noexcept nogil:
    """Accumulate into a fragment of whole elements. Blocks at listed offsets are taken in order, as they may repeat."""
    cdef i64 base = fragment.address + shift, repeat
    if fragment.blocks == 0:
        operate_block(operator, <char *>base, operands, fragment.bytes)
    elif operator.op == OP_NO_OP:
        if operands.result:
            gather(fragment, shift, operands.result)
    elif operator.op == OP_REPLACE and not operands.result:
        scatter(fragment, shift, operands.source)
    elif goes_by_block(operator, fragment):
        for repeat in range(fragment.repeats):
            if fragment.offsets:
                operate_offsets(operator, fragment, base + repeat * fragment.step, &operands)
            else:
                operate_runs(operator, fragment, base + repeat * fragment.step, &operands)
    else:
        operate_packed(operator, fragment, shift, operands)


cdef inline bint goes_by_block(Operator operator, const Fragment *fragment) noexcept nogil:
    """Whether kernel calls on the blocks themselves are possible, and beat gathering the blocks first."""
    cdef i64 element = element_size(operator), once = fragment.bytes // fragment.repeats, calls = 0, index
    cdef i64 in_one_call = element if kernel_of(operator) else 0  # the length of blocks that `strided` takes
    cdef const Run *run
    if fragment.offsets:
        return once // fragment.blocks % element == 0
    for index in range(fragment.blocks):
        run = &fragment.runs[index]
        if run.length % element:
            return False
        calls += 1 if run.length == in_one_call else run.count
    # Gathering is quick only for blocks that repeat.
    return calls * WORTH_A_CALL <= once or (in_one_call and calls * fragment.repeats <= 2 * fragment.blocks)


cdef bint are_rows_of_pairs(Operator operator, const Span *target, const Span *source) noexcept nogil:
    """Whether `operate_rows` takes them: it spares packing the padded pairs of the source."""
    return (
        operator.index != TYPE_NONE and kernel_of(operator) != NULL
        and target.shape != NULL and target.shape == source.shape and target.shape.size == element_size(operator)
    )


cdef void operate_rows(Operator operator, const Span *target, i64 shift, const Span *source, i64 start,
                       i64 size) noexcept nogil:
    """Accumulate `size` packed bytes, from the byte `start`."""
    cdef const Shape *pair = target.shape
    cdef i64 offset = pair.low + start // pair.size * pair.extent
    kernel_of(operator).padded(<char *>(target.address + shift + offset), <char *>(source.address + offset),
                               pair.extent, size // pair.size)
