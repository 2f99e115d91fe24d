"""A window's calls, for callers without the GIL. Each returns 0, or an MPI error class."""

cimport numpy as cnp
from cpython.ref cimport PyObject
from libc.stdint cimport uint64_t

from osc_rdma._compiled.handles cimport (
    ACCUMULATE, FETCH, GET, PUT, SWAP, attend, is_time_to_attend, mapped_target, run_mapped, view_of,
)
from osc_rdma._core.target cimport SHARED, Target
from osc_rdma._datatypes.layout cimport OP_NO_OP, OP_SWAP_IF_EQUAL, Operator, allows
from osc_rdma._system.atomics cimport fence, multiply_overflows, peek
from osc_rdma._window.epochs cimport LOCKED, Epochs
from osc_rdma._window.shortcuts cimport find_offset

from mpi4py import MPI

from osc_rdma._compiled.handles import DTYPES, OP_NAMES
from osc_rdma._datatypes import elements
from osc_rdma._system.errors import Error
from osc_rdma._window.win import Win

cdef extern from "Python.h" nogil:
    Py_ssize_t length_of "Py_SIZE"(PyObject *sequence)

cnp.import_array()

# The methods of `synchronise`, with their parameters' defaults.
CALLS = (
    ("Flush", {"rank": None}),
    ("Flush_local", {"rank": None}),
    ("Flush_all", {}),
    ("Flush_local_all", {}),
    ("Sync", {}),
    ("Lock", {"rank": None, "lock_type": MPI.LOCK_EXCLUSIVE, "assertion": 0}),
    ("Unlock", {"rank": None}),
    ("Lock_all", {"assertion": 0}),
    ("Unlock_all", {}),
    ("Get_notify_value", {"notification_idx": 0}),
    ("Reset_notify_value", {"notification_idx": 0}),
    ("Wait_notify", {"notification_idx": 0, "value": 1}),
)

cdef tuple dtypes = DTYPES, ops = tuple([getattr(MPI, name) for name in OP_NAMES])
cdef cnp.dtype BYTE = DTYPES[4]

cdef enum:
    TYPES = 13  # as in osc_rdma.h
    OPS = 12


cdef struct Kernel:
    Operator numbers
    int size  # of an element; 0 if the operator is not defined on it


cdef Kernel[TYPES][OPS + 1] kernels  # the last of each type swaps


cdef int list_kernels() except -1:
    cdef Kernel *kernel
    for row, dtype in enumerate(DTYPES):
        for column, op in enumerate([*map(elements.OPERATOR_NAMES.index, OP_NAMES), OP_SWAP_IF_EQUAL]):
            kernel = &kernels[row][column]
            kernel.numbers = Operator(op, elements.type_of_dtype(dtype), 0)
            kernel.size = dtype.itemsize if allows(kernel.numbers) else 0
    return 0


list_kernels()


cpdef Handle handle_of(win):
    if not isinstance(win, Win):
        raise TypeError(f"a compiled caller needs an osc_rdma.Win, not {type(win).__module__}.{type(win).__name__}")
    cdef Epochs window = getattr(win, "_core", None)
    return Handle(win, None if window is None else window.domain, window)


cdef int operate(Handle handle, const Operation *operation, i64 rank, i64 disp, i64 notification) noexcept nogil:
    cdef int status = attend(handle) if is_time_to_attend() else 0
    if status or (notification == NOT_NOTIFIED and on_mapped(handle, operation, rank, disp)):
        return status
    return operate_with_gil(handle, operation, rank, disp, notification)


cdef int operate_with_gil(Handle handle, const Operation *operation, i64 rank, i64 disp,
                          i64 notification) noexcept with gil:
    """Apart, because a function that takes the GIL anywhere also takes it when it returns."""
    try:
        return by_method(handle.owner, operation, rank, disp, notification)
    except BaseException as error:
        return handle.fail(error)


cdef inline bint on_mapped(Handle handle, const Operation *operation, i64 rank, i64 disp) noexcept nogil:
    """False, with nothing done, for any other operation and for any mistake."""
    cdef PyObject *target = mapped_target(handle, rank)
    cdef const Kernel *kernel = &kernels[0][0]
    cdef i64 size = operation.count, offset
    if target == NULL or size <= 0 or not has_buffers(operation):
        return False
    if operation.action >= ACCUMULATE:
        if <uint64_t>operation.type >= TYPES or <uint64_t>operation.op >= OPS:
            return False
        kernel = &kernels[operation.type][OPS if operation.action == SWAP else operation.op]
        if not kernel.size or (kernel.numbers.op == OP_NO_OP and operation.action == ACCUMULATE):
            return False
        if multiply_overflows(size, kernel.size, &size):
            return False
    if not find_offset(<Epochs>handle.client, <Target>target, disp, size, &offset):
        return False
    return run_mapped(handle, <Target>target, operation, kernel.numbers, offset, size)


cdef inline bint has_buffers(const Operation *operation) noexcept nogil:
    if operation.action == PUT or operation.action == ACCUMULATE:
        return operation.origin.data != NULL
    if operation.action == GET:
        return operation.result.data != NULL
    return operation.origin.data and operation.result.data and (operation.action == FETCH or operation.compare.data)


cdef int by_method(win, const Operation *operation, i64 rank, i64 disp, i64 notification) except -1:
    cdef i64 action = operation.action, count = operation.count
    if count < 0:
        raise Error(MPI.ERR_COUNT, f"the count {count} is negative")
    if action == PUT or action == GET:
        origin = view_of(operation.origin if action == PUT else operation.result, count, BYTE)
        if notification != NOT_NOTIFIED:
            (win.Put_notify if action == PUT else win.Get_notify)(origin, rank, disp, notification)
        elif action == PUT:
            win.Put(origin, rank, disp)
        else:
            win.Get(origin, rank, disp)
        return 0
    if <uint64_t>operation.type >= TYPES:
        raise Error(MPI.ERR_TYPE, f"{operation.type} is not an osc_rdma_type")
    if <uint64_t>operation.op >= OPS:
        raise Error(MPI.ERR_OP, f"{operation.op} is not an osc_rdma_op")
    cdef cnp.dtype dtype = dtypes[operation.type]
    origin = view_of(operation.origin, count, dtype)
    if action == ACCUMULATE:
        win.Accumulate(origin, rank, disp, ops[operation.op])
    elif action == FETCH:
        win.Fetch_and_op(origin, view_of(operation.result, 1, dtype), rank, disp, ops[operation.op])
    else:
        compare, result = view_of(operation.compare, 1, dtype), view_of(operation.result, 1, dtype)
        win.Compare_and_swap(origin, compare, result, rank, disp)
    return 0


cdef int synchronise(Handle handle, i64 call, i64 first, i64 second, i64 third, i64 *found) noexcept nogil:
    """One of `CALLS`, with as many arguments as it takes. If it has a result, that goes to `found`."""
    cdef int status = attend(handle) if call == SYNC and is_time_to_attend() else 0
    if call <= SYNC and is_complete(handle, call, first):
        if call != FLUSH_LOCAL and call != FLUSH_LOCAL_ALL:
            fence()  # as in `flush`
        return status
    return status or synchronise_with_gil(handle, call, first, second, third, found)


cdef int synchronise_with_gil(Handle handle, i64 call, i64 first, i64 second, i64 third, i64 *found) noexcept with gil:
    try:
        name, parameters = CALLS[call]
        result = getattr(handle.owner, name)(*(first, second, third)[:len(parameters)])
        if result is not None:
            found[0] = result
    except BaseException as error:
        return handle.fail(error)
    return 0


cdef inline bint is_complete(Handle handle, i64 call, i64 rank) noexcept nogil:
    """Whether this flush is allowed, and has nothing to wait for."""
    if handle.targets == NULL or handle.domain.closed is not None or peek(&handle.domain.requests):
        return False
    if call == SYNC:
        return True
    cdef bint is_all_locked = (<Epochs>handle.client).all_state == LOCKED
    if call == FLUSH_ALL or call == FLUSH_LOCAL_ALL:
        return (is_all_locked or (<Epochs>handle.client).locked) and not length_of(<PyObject *>handle.dirty)
    cdef PyObject *target = mapped_target(handle, rank)
    if target == NULL or peek(&(<Target>target).issued) != peek(&(<Target>target).completed):
        return False
    return is_all_locked or (<Target>target).access >= SHARED


# For Numba, which links by name.
ADDRESSES = {"osc_rdma_operate": <size_t>operate, "osc_rdma_synchronise": <size_t>synchronise}
UNNOTIFIED = NOT_NOTIFIED
