# A box of an array, as a span.

from libc.string cimport memset

from osc_rdma._datatypes.layout cimport Branch, Run, Shape, Span, contiguous
from osc_rdma._system.atomics cimport i64


cdef struct Stride:
    i64 count, step  # the step is in bytes


cdef struct Level:
    # The shape of a box's last axes. That of the innermost is a run of blocks; any other repeats the one below.
    Shape shape
    Run run
    Branch branch


cdef inline void cover_box(Span *span, Level *levels, i64 address, i64 itemsize, const Stride *strides,
                           int ndim) noexcept nogil:
    """Make `span` cover a box that is not empty, from its first element at `address`. It uses up to `ndim` levels."""
    cdef i64 block = itemsize, size = itemsize, low = 0, high = 0, reach
    cdef Level *level = NULL
    cdef Stride stride
    cdef int axis
    for axis in range(ndim - 1, -1, -1):
        stride = strides[axis]
        if stride.count == 1:
            continue
        size *= stride.count
        if level == NULL and stride.step == block:
            block = size
            continue
        reach = (stride.count - 1) * stride.step
        low, high = low + min(reach, 0), high + max(reach, 0)
        if level == levels and stride.step == level.run.count * level.run.stride:
            level.run.count *= stride.count
        elif level == NULL:
            level = levels
            memset(&level.shape, 0, sizeof(Shape))
            level.run, level.shape.runs = Run(0, block, stride.count, stride.step), &level.run
        else:
            level += 1
            memset(&level.shape, 0, sizeof(Shape))
            level.branch = Branch(&(level - 1).shape, 0, stride.count, stride.step, 0)
            level.shape.branches = &level.branch
        level.shape.blocks, level.shape.length, level.shape.size = 1, block, size
        level.shape.low, level.shape.high = low, high + block
    contiguous(span, address, size, NULL)
    if level:
        span.shape, span.low, span.high = &level.shape, address + low, address + high + block
