"""Begin the transfers of a selection. A box is one strided transfer for each owner. This module needs no MPI."""

cimport cython
from cpython.ref cimport PyObject
from libc.stdlib cimport free, malloc
from libc.string cimport memset

from osc_rdma._array.distribution cimport MOST_AXES, Axis, padded_index, padded_length
from osc_rdma._array.points cimport start_points
from osc_rdma._array.selection cimport Along, Share, first_shares, next_shares
from osc_rdma._array.strides cimport Level, Stride, cover_box
from osc_rdma._datatypes.layout cimport OP_SWAP_IF_EQUAL, Operator, Span, allows, contiguous
from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.transfer cimport ACCUMULATE, GET, PUT, Transfer

cnp.import_array()

cdef enum:
    FEW_LEVELS = 4

SWAP_IF_EQUAL = OP_SWAP_IF_EQUAL


def is_defined(int op, int type):
    return allows(Operator(op, type, 0))


@cython.final
@cython.internal
@cython.no_gc
@cython.freelist(4)
cdef class Shapes:
    """Those of one owner's transfer. Endpoints hold it, and through it the local arrays."""

    cdef object arrays
    cdef Level[FEW_LEVELS] few
    cdef Level *many

    def __dealloc__(self):
        free(self.many)


cpdef int start(Access access, Selection selection, cnp.ndarray source, cnp.ndarray result, tuple operator=None,
                cnp.ndarray compare=None) except -1:
    """Begin a put, a get, or with `operator` (its number, and the type's) an accumulate. The arrays are packed."""
    cdef Transfer whole
    if not selection.nbytes:
        return 0
    memset(&whole, 0, sizeof(whole))
    whole.kind = ACCUMULATE if operator else GET if source is None else PUT
    if operator:
        whole.operator = Operator(operator[0], operator[1], 0)
    arrays = source, result, compare
    contiguous(&whole.source, address_of(source, selection), 0 if source is None else selection.nbytes, <PyObject *>arrays)
    contiguous(&whole.result, address_of(result, selection), 0 if result is None else selection.nbytes, <PyObject *>arrays)
    whole.compare = <char *>address_of(compare, selection)
    if selection.picks is not None or compare is not None:  # a swap of several elements needs listed offsets
        return start_points(access, selection, &whole)
    cdef Share[MOST_AXES] shares
    first_shares(selection, shares)
    while True:
        start_box(access, selection, shares, &whole)
        if not next_shares(selection, shares):
            return 0


cdef inline i64 address_of(cnp.ndarray array, Selection selection) except -1:
    if array is None:
        return 0
    if not cnp.PyArray_IS_C_CONTIGUOUS(array) or cnp.PyArray_NBYTES(array) != selection.nbytes:
        raise IndexError("a mask has changed during the access")
    return <i64>cnp.PyArray_DATA(array)


cdef int start_box(Access access, Selection selection, const Share *shares, const Transfer *whole) except -1:
    """The part of the box that lies in one block."""
    cdef Stride[MOST_AXES] remote, local
    cdef int ndim = selection.distribution.ndim, owner = 0, number
    cdef i64 itemsize = selection.distribution.itemsize, step = itemsize, offset = 0, place = 0
    cdef const Axis *axis
    cdef const Along *along
    cdef Share share
    for number in range(ndim - 1, -1, -1):
        axis, along, share = &selection.distribution.axes[number], &selection.along[number], shares[number]
        remote[number], local[number] = Stride(share.count, along.step * step), Stride(share.count, along.stride)
        owner += share.part * axis.rank_step
        offset += padded_index(axis, share.part, along.start + share.first * along.step) * step
        place += share.first * along.stride
        step *= padded_length(axis, share.part)
    cdef Shapes shapes = Shapes.__new__(Shapes)
    cdef Level *levels = shapes.few
    shapes.arrays = <object>whole.source.owner
    if 2 * ndim > FEW_LEVELS:
        levels = shapes.many = <Level *>malloc(2 * ndim * sizeof(Level))
        if levels == NULL:
            raise MemoryError("no memory to describe a box")
    cdef Transfer transfer = whole[0]
    cdef Span packed
    cover_box(&transfer.target, levels, offset, itemsize, remote, ndim)
    cover_box(&packed, levels + ndim, place, itemsize, local, ndim)
    move_to(&transfer.source, &packed)
    move_to(&transfer.result, &packed)
    transfer.source.owner = transfer.result.owner = transfer.target.owner = <PyObject *>shapes
    return access.start(owner, &transfer)


cdef inline void move_to(Span *array, const Span *part) noexcept:
    """Narrow a whole array's span to a part, which is given by offsets."""
    cdef i64 address = array.address
    if array.bytes:
        array[0] = part[0]
        array.address, array.low, array.high = address + part.address, address + part.low, address + part.high
