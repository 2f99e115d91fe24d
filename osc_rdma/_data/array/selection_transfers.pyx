"""Begin the transfers of a selection. A box is one strided transfer for each owner. This module needs no MPI."""

from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.ref cimport PyObject

from osc_rdma._data.array.distribution cimport MOST_AXES, Axis, padded_index, padded_length
from osc_rdma._data.array.points cimport start_points
from osc_rdma._data.array.selection cimport Along, Share, first_shares, next_shares
from osc_rdma._data.array.strides cimport Level, Stride, cover_box
from osc_rdma._datatypes.layout cimport OP_SWAP_IF_EQUAL, Operator, contiguous
from osc_rdma._datatypes.reduction cimport allows
from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.handlers cimport SCATTERED_ACCUMULATE
from osc_rdma._transports.transfer cimport ACCUMULATE, APPLY, GET, PUT, Kind, Transfer, begin_transfer

cnp.import_array()

SWAP_IF_EQUAL = OP_SWAP_IF_EQUAL


def is_defined(int op, int type):
    return allows(Operator(op, type, 0))


cdef class OnDevice:
    """A packed array on a GPU, which device_block.pyx makes."""


cpdef int start(Access access, Selection selection, source, result, tuple operator=None,
                cnp.ndarray compare=None) except -1:
    """Begin a put, a get, or with `operator` (its number, and the type's) an accumulate.

    The arrays are packed. `source` and `result` are NumPy's, `OnDevice` or None.
    """
    cdef Transfer transfer
    cdef Share[MOST_AXES] shares
    cdef Span sources, results, compares
    if not selection.nbytes:
        return 0
    cdef Kind kind = ACCUMULATE if operator else GET if source is None else PUT
    arrays = source, result, compare
    cover(&sources, source, selection, arrays)
    cover(&results, result, selection, arrays)
    if operator:
        transfer.operator = Operator(operator[0], operator[1], 0)
    if selection.picks is not None or compare is not None:  # a swap of several elements needs listed offsets
        begin_transfer(&transfer, kind, NULL)
        contiguous(&transfer.target, 0, 0, NULL)
        cover(&compares, compare, selection, arrays)
        transfer.source, transfer.result, transfer.compare = sources, results, <char *>compares.address
        if operator:
            transfer.kind, transfer.handler = APPLY, SCATTERED_ACCUMULATE
        return start_points(access, selection, &transfer)
    first_shares(selection, shares)
    while True:
        begin_transfer(&transfer, kind, NULL)
        start_box(access, selection, shares, &transfer, arrays, &sources, &results)
        if not next_shares(selection, shares):
            return 0


cdef inline int cover(Span *span, array, Selection selection, owner) except -1:
    contiguous(span, 0, 0, <PyObject *>owner)
    if array is None:
        return 0
    if type(array) is OnDevice:
        span[0], span.owner = (<OnDevice>array).span, <PyObject *>owner
    elif cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray?>array):
        contiguous(span, <i64>cnp.PyArray_DATA(<cnp.ndarray>array), cnp.PyArray_NBYTES(<cnp.ndarray>array), span.owner)
    if span.bytes != selection.nbytes:
        raise IndexError("a mask has changed during the access")
    return 0


cdef int start_box(Access access, Selection selection, const Share *shares, Transfer *transfer, arrays,
                   const Span *source, const Span *result) except -1:
    """The part of the box that lies in one block. The last two are the packed arrays, and may have no bytes."""
    cdef Stride[MOST_AXES] remote, local
    cdef int ndim = selection.distribution.ndim, owner = 0, depth = 0, number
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
        depth += share.count > 1
    cdef bytes shapes = PyBytes_FromStringAndSize(NULL, 2 * depth * sizeof(Level))
    cdef Level *levels = <Level *><char *>shapes
    held = arrays, shapes
    cover_box(&transfer.target, levels, offset, itemsize, remote, ndim)
    if source.bytes:
        cover_box(&transfer.source, levels + depth, source.address + place, itemsize, local, ndim)
        transfer.source.device, transfer.source.stream = source.device, source.stream
    if result.bytes:  # which has the same shapes
        cover_box(&transfer.result, levels + depth, result.address + place, itemsize, local, ndim)
        transfer.result.device, transfer.result.stream = result.device, result.stream
    transfer.source.owner = transfer.result.owner = transfer.target.owner = <PyObject *>held
    return access.start(owner, transfer)
