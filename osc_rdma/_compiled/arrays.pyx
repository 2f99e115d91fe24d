"""A `GlobalArray`'s accesses of an element or a row, for callers without the GIL."""

cimport cython
cimport numpy as cnp
from cpython.ref cimport PyObject
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memset

from osc_rdma._compiled.handles cimport (
    ACCUMULATE, FETCH, GET, PUT, Buffer, Handle, Operation, make_progress, describe, is_time_to_make_progress,
    known_target, run_mapped, view_of,
)
from osc_rdma._core.attempts cimport try_flush, try_perform
from osc_rdma._core.target cimport Target, flush, mapped_address
from osc_rdma._data.array.distribution cimport Distribution, Location, descend, from_start
from osc_rdma._datatypes.layout cimport Operator, contiguous
from osc_rdma._system.atomics cimport fence, fence_acq_rel, fetch_add, i64
from osc_rdma._system.package_lock cimport package_lock
from osc_rdma._transports.transfer cimport Keeper, Transfer

from osc_rdma._compiled import handles as _handles
from osc_rdma._data.array import operators

cnp.import_array()

cdef enum:
    DECLINED = -1  # in place of a status: nothing is done
    IS_ROW = 128

cdef tuple ops = operators.OPS, dtypes = _handles.DTYPES


cdef struct Reply:
    # Precedes the bytes that a transfer fetches. They may arrive after an interrupt, when the caller's buffer has gone.
    i64 references
    i64 padding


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
        status = attempt(handle, operation, index, named, numbers) if kernel >= 0 else DECLINED
    return access_with_gil(handle, operation, index, named) if status == DECLINED else status


cdef int access_with_gil(Handle handle, const Operation *operation, const i64 *index, i64 named) noexcept with gil:
    try:
        return by_method(handle.owner, operation, tuple([index[axis] for axis in range(named)]))
    except BaseException as error:
        return handle.fail(error)


cdef inline int attempt(Handle handle, const Operation *operation, const i64 *index, i64 named,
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
    cdef PyObject *target = known_target(handle, place.owner)
    cdef i64 size = operation.count * itemsize
    if target == NULL or not size:
        return DECLINED
    cdef char *address = mapped_address(<Target>target, place.element * size, size)
    if address == NULL:
        return attempt_transfer(handle, <Target>target, operation, operator, place.element * size, size)
    if not run_mapped(handle, <Target>target, operation, operator, address, place.element * size, size):
        return DECLINED
    if operation.action == GET:
        fence_acq_rel()  # as in a local flush
    else:
        fence()  # as in a flush
    return 0


cdef void hold_reply(void *reply) noexcept nogil:
    fetch_add(&(<Reply *>reply).references, 1)


cdef void let_go_of_reply(void *reply) noexcept nogil:
    if fetch_add(&(<Reply *>reply).references, -1) == 1:
        free(reply)


cdef int attempt_transfer(Handle handle, Target target, const Operation *operation, Operator operator, i64 offset,
                          i64 size) noexcept nogil:
    cdef Transfer transfer
    describe(&transfer, operation, operator, offset, size)
    cdef Reply *reply = <Reply *>malloc(sizeof(Reply) + transfer.result.bytes)
    if reply == NULL:
        return DECLINED
    reply.references = 1
    cdef Keeper keeper = Keeper(reply, hold_reply, let_go_of_reply)
    if transfer.result.bytes:
        contiguous(&transfer.result, <i64>(reply + 1), size, NULL)
    cdef int status = DECLINED
    if try_perform(handle.domain, target, &transfer, &keeper):
        status = 0 if try_flush(target, False) else flush_with_gil(handle, target)
    if status == 0 and transfer.result.bytes:
        memcpy(operation.result.data, reply + 1, size)
    let_go_of_reply(reply)
    return status


cdef int flush_with_gil(Handle handle, Target target) noexcept with gil:
    try:
        with cython.critical_section(package_lock):
            return flush(target, False)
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
