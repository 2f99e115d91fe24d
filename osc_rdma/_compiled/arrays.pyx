"""A `GlobalArray`'s accesses of an element or a row, for callers without the GIL."""

cimport cython
cimport numpy as cnp
from cpython.ref cimport PyObject
from libc.string cimport memcpy, memset

from osc_rdma._compiled.handles cimport (
    ACCUMULATE, FETCH, GET, PUT, Buffer, Handle, Operation, adopt, describe, is_time_to_make_progress, known_target,
    make_progress, run_mapped, view_of,
)
from osc_rdma._core.flush cimport flush, order_mapped
from osc_rdma._core.submit cimport start_transfer, submit_waiting
from osc_rdma._core.target cimport Peer, Target
from osc_rdma._data.array.distribution cimport Distribution, Location, descend, from_start
from osc_rdma._data.ranks cimport require_usable
from osc_rdma._datatypes.layout cimport Operator, contiguous
from osc_rdma._system.atomics cimport i64
from osc_rdma._system.package_lock cimport package_lock
from osc_rdma._transports.keeper cimport Kept, let_go, new_block
from osc_rdma._transports.transfer cimport MAPPED, Transfer

from osc_rdma._compiled import handles as _handles
from osc_rdma._data.array import operators

cnp.import_array()

cdef enum:
    DECLINED = -1  # in place of a status: nothing is done
    IS_ROW = 128

cdef tuple ops = operators.OPS, dtypes = _handles.DTYPES


def handle_of(array):
    domain, distribution = array._domain, array._distribution
    with cython.critical_section(package_lock):
        return Handle(array, domain, distribution)


cdef int access(Handle handle, const Operation *operation, const i64 *index, i64 named, i64 kernel) noexcept nogil:
    """Of all that the first `named` axes' indices select. Return 0, or an MPI error class.

    `operation.op` is a place in `operators.OPS`. `kernel` has the operator's number and, from bit 8, the type's; it is
    negative if the operation needs more than a kernel, and only then may an operand have another dtype than the
    array. `operation.type` has a byte for `origin` and one for `compare`: a place in `DTYPES`, plus `ROW` for a row.
    """
    cdef int status = make_progress(handle) if is_time_to_make_progress() else 0
    cdef Operator numbers
    memset(&numbers, 0, sizeof(numbers))
    numbers.op, numbers.type = kernel & 255, kernel >> 8
    if not status:
        status = locate_and_run(handle, operation, index, named, numbers) if kernel >= 0 else DECLINED
    return access_with_gil(handle, operation, index, named) if status == DECLINED else status


cdef int access_with_gil(Handle handle, const Operation *operation, const i64 *index, i64 named) noexcept with gil:
    try:
        return by_method(handle.owner, operation, tuple([index[axis] for axis in range(named)]))
    except BaseException as error:
        return handle.fail(error)


cdef inline int locate_and_run(Handle handle, const Operation *operation, const i64 *index, i64 named,
                               Operator operator) noexcept nogil:
    """Return a status. The elements must lie in a row in one owner's memory."""
    cdef Location place = Location(0, 0)
    cdef i64 axis, number, itemsize = (<Distribution>handle.client).itemsize
    for axis in range(named):
        number = from_start(&(<Distribution>handle.client).axes[axis].parts, index[axis])
        if number < 0:
            return DECLINED
        descend(&place, &(<Distribution>handle.client).axes[axis], number)
    for axis in range(named, (<Distribution>handle.client).ndim):
        if not (<Distribution>handle.client).axes[axis].is_whole:
            return DECLINED
    cdef Target *target = known_target(handle, place.owner)
    cdef i64 size = operation.count * itemsize
    if target == NULL or not size:
        return DECLINED
    if not run_mapped(target, operation, operator, place.element * size, size):
        return run_transfer(handle, target, operation, operator, place.element * size, size)
    order_mapped(operation.action == GET)
    return 0


cdef int run_transfer(Handle handle, Target *target, const Operation *operation, Operator operator, i64 offset,
                      i64 size) noexcept nogil:
    cdef Transfer transfer
    cdef Kept reply = Kept(NULL, NULL)
    cdef int status = 0
    describe(&transfer, operation, operator, offset, size)
    if transfer.result.bytes and target.memory != MAPPED:  # the caller's buffer may have gone when the bytes arrive
        reply = new_block(size)
        if reply.owner == NULL:
            return DECLINED
        transfer.keeper, transfer.source.owner = reply.keeper, NULL  # the source of a fetch is copied at once
        contiguous(&transfer.result, <i64>reply.owner, size, <PyObject *>reply.owner)
    if submit_waiting(target, &transfer) or flush(target, False, False):
        status = go_on_with_gil(handle, <Peer>target.peer, &transfer)
    if status == 0 and reply.owner:
        memcpy(operation.result.data, reply.owner, size)
    let_go(reply, False)
    return status


cdef int go_on_with_gil(Handle handle, Peer peer, Transfer *transfer) noexcept with gil:
    try:
        with cython.critical_section(package_lock):
            _owners = adopt(transfer)
            require_usable(handle.domain)
            start_transfer(peer, transfer)
            return flush(&peer.target, False, True)
    except BaseException as error:
        return handle.fail(error)


cdef int by_method(array, const Operation *operation, tuple index) except -1:
    cdef cnp.dtype dtype = array.dtype
    cdef i64 action = operation.action, count = operation.count
    shape = array.shape[len(index):]
    if action == GET:
        result = array[index]
    else:
        values = operand(operation.origin, operation.type & 255, count, shape)
        if action == PUT:
            array[index] = values
        elif action == ACCUMULATE:
            array.accumulate(index, values, ops[operation.op])
        elif action == FETCH:
            result = array.fetch_op(index, values, ops[operation.op])
        else:
            result = array.compare_swap(index, operand(operation.compare, operation.type >> 8, count, shape), values)
    if action != PUT and action != ACCUMULATE:
        view_of(operation.result, count, dtype).reshape(shape)[...] = result
    return 0


cdef object operand(Buffer buffer, i64 form, i64 count, shape):
    """Numba gives Python's numbers the types of NumPy's widest. They count as Python's, which never wrap around."""
    if form & IS_ROW:
        return view_of(buffer, count, dtypes[form - IS_ROW]).reshape(shape)
    number = view_of(buffer, 1, dtypes[form])[0]
    return number.item() if number.dtype.kind != "c" and number.itemsize == 8 else number


# For Numba, which links by name.
ADDRESSES = {"osc_rdma_access": <size_t>access}
ROW = IS_ROW
