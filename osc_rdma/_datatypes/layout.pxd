from cpython.ref cimport PyObject
from libc.stdint cimport uint8_t
from libc.string cimport memcpy, memmove, memset

from osc_rdma._datatypes.signature cimport Signature
from osc_rdma._system.atomics cimport add_overflows, i64, multiply_overflows

cdef extern from "osc_rdma/_datatypes/kernels.h" nogil:
    enum: OP_SUM, OP_MINLOC, OP_REPLACE, OP_NO_OP, OP_SWAP_IF_EQUAL, TYPE_NONE, TYPE_i8, TYPE_u8
    bint string_copy_is_slow "osc_string_copy_is_slow"(i64 to, i64 source)
    ctypedef struct Operator "osc_operator":
        uint8_t op
        uint8_t type
        uint8_t index

cdef enum:
    MAX_RUNS = 256  # in a fragment; or as many offsets as take the same room. Even, so that it cuts no pair in two
    MAX_OFFSETS = 1024
    BOUNCE = 16384      # bytes of packed data kept on the stack
    VECTOR_COPY = 2048  # the most bytes that glibc is sure to copy without a string instruction


cdef struct Run:
    # `count` blocks of `length` bytes, `stride` apart.
    i64 offset, length, count, stride


cdef struct Branch:
    # `count` copies of a shape, `stride` apart.
    const Shape *shape
    i64 offset, count, stride
    i64 start  # the packed bytes of the branches before it


cdef struct Shape:
    # One item of a datatype, in the order of packing. It has one of three lists, and with the first two it is a leaf.
    const Run *runs
    const i64 *offsets  # of blocks of one length
    const Branch *branches
    i64 blocks          # how long that list is
    i64 length          # of the first block
    i64 size, extent
    i64 low, high       # the bytes touched
    i64 name            # of a leaf's first entry, and counting up from there; never used again. 0 if it has none
    bint dense          # items in a row are one block
    Operator element    # its `op` is unused; its `type` is TYPE_NONE if the basic types differ


cdef class Layout:
    cdef Shape shape
    cdef Signature signature
    cdef Run only_run  # spares most layouts their `memory`
    cdef void *memory  # of the shape's list
    cdef list held     # whatever else the shape points into. Python frees nested lists without deep recursion


cdef struct Span:
    # The first `bytes` bytes of a row of items at an address. Without a shape, they are contiguous.
    i64 address, bytes
    i64 low, high
    const Shape *shape
    int device       # unless 0, the number of the `Gpu` that has it: the processor must not touch it
    i64 stream       # if so, the handle of the one whose work on it comes first
    PyObject *owner  # borrowed: whoever keeps the span past the call keeps this, for the memory and the shape


cdef struct Cursor:
    # A position in a span. It has no stack, so a copy of it is a second cursor, however deep the tree is.
    const Shape *shape
    i64 address, left         # with a shape, `address` stays that of the first item
    const Shape *leaf
    i64 offset, copies, step  # the leaf's current copy, how many are left with that one, and how far apart
    i64 run, block, done      # the position in that copy
    const Branch *branch      # the one that leads to the leaf
    i64 siblings, base        # how many branches follow it, and the offset from which theirs count
    i64 passed                # packed bytes, up to the end of that branch


cdef struct Fragment:
    # A bounded piece of a span: blocks at offsets from `address`, `repeats` times and `step` apart.
    # With no blocks, it is contiguous.
    i64 address, bytes, blocks
    const Run *runs
    const i64 *offsets
    i64 repeats, step
    i64 name  # unless 0, all fragments with this name and as many blocks have the same list


cdef void copy_in_steps(char *to, const char *source, i64 size) noexcept nogil
cdef void advance(Cursor *cursor, i64 budget, Fragment *fragment, Run *runs, i64 most_runs) noexcept nogil
cdef void advance_compactly(Cursor *cursor, i64 budget, Fragment *fragment, Run *runs, bint for_message) noexcept nogil
cdef bint bounds(const Fragment *fragment, i64 *low, i64 *high) noexcept nogil
cdef void gather(const Fragment *fragment, i64 shift, char *packed) noexcept nogil
cdef void scatter(const Fragment *fragment, i64 shift, const char *packed) noexcept nogil
cdef void pack(Cursor *cursor, char *packed, i64 size) noexcept nogil
cdef void unpack(Cursor *cursor, const char *packed, i64 size) noexcept nogil
cdef void copy_span(const Span *to, i64 to_shift, const Span *source, i64 source_shift) noexcept nogil


cdef inline void copy(void *to, const void *source, i64 size) noexcept nogil:
    # A word moves in one store, so a target that polls a flag sees it written whole, and once.
    if size == 8:
        memcpy(to, source, 8)
    elif size == 4:
        memcpy(to, source, 4)
    elif size > VECTOR_COPY and string_copy_is_slow(<i64>to, <i64>source):
        copy_in_steps(<char *>to, <const char *>source, size)
    else:
        memmove(to, source, size)


cdef inline void contiguous(Span *span, i64 address, i64 size, PyObject *owner) noexcept nogil:
    span.address = span.low = address
    span.bytes = size
    span.high = address + size
    span.shape = NULL
    span.device = 0
    span.owner = owner


cdef inline bint place(Span *span, i64 address, const Shape *shape, i64 count) noexcept nogil:
    """Make `span` cover `count` items at `address`. False if that overflows 64 bits."""
    cdef i64 reach
    if multiply_overflows(count, shape.size, &span.bytes):
        return False
    if shape.dense or (count == 1 and shape.blocks == 1 and shape.runs and shape.runs.count == 1) or not span.bytes:
        span.shape = NULL
        if add_overflows(address, shape.low, &span.address):
            return False
        span.low = span.address
        return not add_overflows(span.low, span.bytes, &span.high)
    span.shape = shape
    span.address = address
    return not (
        multiply_overflows(count - 1, shape.extent, &reach)
        or add_overflows(address, shape.low, &span.low) or add_overflows(span.low, min(reach, 0), &span.low)
        or add_overflows(address, shape.high, &span.high) or add_overflows(span.high, max(reach, 0), &span.high)
    )


cdef inline void rewind(Cursor *cursor, const Span *span) noexcept nogil:
    cursor.shape = span.shape
    cursor.address = span.address
    cursor.left = span.bytes
    cursor.copies = cursor.siblings = cursor.passed = 0
    cursor.run = cursor.block = cursor.done = 0


cdef inline Fragment listed_fragment(i64 address, i64 size, const i64 *offsets, i64 blocks) noexcept nogil:
    return Fragment(address, size, blocks, NULL, offsets, 1, 0, 0)


cdef inline void list_blocks(Shape *shape, const i64 *offsets, i64 count, i64 length, i64 reach) noexcept nogil:
    """Make `shape` blocks of `length` bytes at `offsets`, which may repeat. All lie within `reach` bytes."""
    memset(shape, 0, sizeof(Shape))
    shape.offsets, shape.blocks, shape.length = offsets, count, length
    shape.size, shape.high = count * length, reach


cdef inline void cover_fragment(Span *span, Shape *shape, const Fragment *fragment) noexcept nogil:
    """Make `span` walk a fragment, by way of `shape`. Its bounds and its owner stay as they are."""
    span.address, span.bytes = fragment.address, fragment.bytes
    span.shape = shape if fragment.blocks else NULL
    if fragment.blocks:
        memset(shape, 0, sizeof(Shape))
        shape.runs, shape.offsets, shape.blocks = fragment.runs, fragment.offsets, fragment.blocks
        shape.size, shape.extent, shape.name = fragment.bytes // fragment.repeats, fragment.step, fragment.name
        shape.length = shape.runs.length if shape.runs else shape.size // shape.blocks


cdef inline Run run_at(const Shape *leaf, i64 index) noexcept nogil:
    return leaf.runs[index] if leaf.runs else Run(leaf.offsets[index], leaf.length, 1, 0)
