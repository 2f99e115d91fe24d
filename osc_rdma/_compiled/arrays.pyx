"""A `GlobalArray`'s accesses of an element or a row, for callers without the GIL."""

cimport numpy as cnp
from cpython.ref cimport PyObject
from libc.string cimport memset

from osc_rdma._array.distribution cimport Distribution, Place, descend
from osc_rdma._compiled.handles cimport (
    ACCUMULATE, FETCH, GET, PUT, Handle, Operation, attend, is_time_to_attend, mapped_target, run_mapped,
    view_of,
)
from osc_rdma._core.target cimport Target
from osc_rdma._datatypes.layout cimport Operator
from osc_rdma._owners.ownership cimport from_start
from osc_rdma._system.atomics cimport fence, fence_acquire, i64

from osc_rdma._array import operators

cnp.import_array()

cdef tuple ops = operators.OPS


def handle_of(array):
    return Handle(array, array._domain, array._distribution)


cdef int access(Handle handle, const Operation *operation, const i64 *index, i64 named, i64 kernel) noexcept nogil:
    """Of all that the first `named` axes' indices select. Return 0, or an MPI error class.

    `operation.op` is a place in `operators.OPS`. `kernel` has the operator's number and, from bit 8, the type's; it is
    negative if the operation needs more than a kernel.
    """
    cdef int status = attend(handle) if is_time_to_attend() else 0
    cdef Operator numbers
    memset(&numbers, 0, sizeof(numbers))
    numbers.op, numbers.type = kernel & 255, kernel >> 8
    if status or (kernel >= 0 and on_mapped(handle, operation, index, named, numbers)):
        return status
    return access_with_gil(handle, operation, index, named)


cdef int access_with_gil(Handle handle, const Operation *operation, const i64 *index, i64 named) noexcept with gil:
    try:
        return by_method(handle.owner, operation, tuple([index[axis] for axis in range(named)]))
    except BaseException as error:
        return handle.fail(error)


cdef inline bint on_mapped(Handle handle, const Operation *operation, const i64 *index, i64 named,
                           Operator operator) noexcept nogil:
    """False, with nothing done, unless the elements lie in a row in one owner's mapped memory."""
    cdef Place place = Place(0, 0)
    cdef i64 axis, number, itemsize = (<Distribution>handle.client).itemsize
    for axis in range(named):
        number = from_start(&(<Distribution>handle.client).axes[axis].parts, index[axis])
        if number < 0:
            return False
        descend(&place, &(<Distribution>handle.client).axes[axis], number)
    for axis in range(named, (<Distribution>handle.client).ndim):
        if not (<Distribution>handle.client).axes[axis].is_whole:
            return False
    cdef PyObject *target = mapped_target(handle, place.owner)
    cdef i64 size = operation.count * itemsize
    if target == NULL or not size:
        return False
    if not run_mapped(handle, <Target>target, operation, operator, place.element * size, size):
        return False
    if operation.action == GET:
        fence_acquire()  # whatever this thread loads next is no older
    else:
        fence()  # as in a flush
    return True


cdef int by_method(array, const Operation *operation, tuple index) except -1:
    cdef cnp.dtype dtype = array.dtype
    cdef i64 action = operation.action, count = operation.count
    shape = array.shape[len(index):]
    if action == GET:
        result = array[index]
    else:
        values = view_of(operation.origin, count, dtype).reshape(shape)
        if action == PUT:
            array[index] = values
        elif action == ACCUMULATE:
            array.accumulate(index, values, ops[operation.op])
        elif action == FETCH:
            result = array.fetch_op(index, values, ops[operation.op])
        else:
            result = array.compare_swap(index, view_of(operation.compare, count, dtype).reshape(shape), values)
    if action != PUT and action != ACCUMULATE:
        view_of(operation.result, count, dtype).reshape(shape)[...] = result
    return 0


# For Numba, which links by name.
ADDRESSES = {"osc_rdma_access": <size_t>access}
