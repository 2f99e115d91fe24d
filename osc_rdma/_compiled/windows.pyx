"""A window's calls, for callers without the GIL. Each returns 0, or an MPI error class."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport uint64_t

from osc_rdma._compiled.handles cimport (
    ACCUMULATE, FETCH, GET, PUT, SWAP, adopt, describe, is_time_to_make_progress, known_target, make_progress,
    overwrites_source, run_mapped, view_of,
)
from osc_rdma._core.domain cimport keep_mpi_going
from osc_rdma._core.flush cimport COMPLETE, REPORT, flush, flush_dirty
from osc_rdma._core.submit cimport start_transfer, submit_waiting
from osc_rdma._core.sync.notify cimport count_mapped
from osc_rdma._core.target cimport CounterBlock, Peer, Target, counter_offset, counters_of
from osc_rdma._datatypes.layout cimport OP_NO_OP, OP_SWAP_IF_EQUAL, Operator
from osc_rdma._datatypes.reduction cimport allows
from osc_rdma._system.atomics cimport Bell, add_overflows, exchange, fence, load, multiply_overflows, peek
from osc_rdma._system.package_lock cimport package_lock
from osc_rdma._system.wait cimport ANYONE, Waiter, begin, end, pause
from osc_rdma._transports.transfer cimport DONE, Transfer
from osc_rdma._window.epochs cimport Epochs, may_access, may_flush

from mpi4py import MPI

from osc_rdma._compiled import handles as _handles
from osc_rdma._datatypes import elements
from osc_rdma._system.errors import Error
from osc_rdma._window.win import Win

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

cdef tuple METHODS = ("Put", "Get", "Accumulate", "Fetch_and_op", "Compare_and_swap")  # by action
cdef tuple dtypes = _handles.DTYPES, ops = tuple([getattr(MPI, name) for name in _handles.OP_NAMES])
cdef cnp.dtype BYTE = dtypes[4]

cdef enum:
    TYPES = 13  # as in osc_rdma.h
    OPS = 12
    DECLINED = -1  # in place of a status: nothing is done


cdef struct Kernel:
    Operator numbers
    int size  # of an element; 0 if the operator is not defined on it


cdef Kernel[TYPES][OPS + 1] kernels  # the last of each type swaps


cdef int list_kernels() except -1:
    cdef Kernel *kernel
    for row, dtype in enumerate(dtypes):
        for column, op in enumerate([*map(elements.OPERATOR_NAMES.index, _handles.OP_NAMES), OP_SWAP_IF_EQUAL]):
            kernel = &kernels[row][column]
            kernel.numbers = Operator(op, elements.type_of_dtype(dtype), 0)
            kernel.size = dtype.itemsize if allows(kernel.numbers) else 0
    return 0


list_kernels()


cpdef Handle handle_of(win):
    if not isinstance(win, Win):
        raise TypeError(f"a compiled caller needs an osc_rdma.Win, not {type(win).__module__}.{type(win).__name__}")
    cdef Epochs window = getattr(win, "_core", None)
    with cython.critical_section(package_lock):
        return Handle(win, None if window is None else window.domain, window)


cdef int operate(Handle handle, const Operation *operation, i64 rank, i64 disp, i64 notification) noexcept nogil:
    cdef int status = make_progress(handle) if is_time_to_make_progress() else 0
    status = status or check_and_run(handle, operation, rank, disp, notification)
    return operate_with_gil(handle, operation, rank, disp, notification) if status == DECLINED else status


cdef int operate_with_gil(Handle handle, const Operation *operation, i64 rank, i64 disp,
                          i64 notification) noexcept with gil:
    """Apart, because a function that takes the GIL anywhere also takes it when it returns."""
    try:
        return by_method(handle.owner, operation, rank, disp, notification)
    except BaseException as error:
        return handle.fail(error)


cdef inline int check_and_run(Handle handle, const Operation *operation, i64 rank, i64 disp,
                              i64 notification) noexcept nogil:
    """Return a status. DECLINED: the first operation on a rank, or in a fence; and any mistake in the arguments."""
    cdef Target *target = known_target(handle, rank)
    cdef const Kernel *kernel = &kernels[0][0]
    cdef i64 size = operation.count, offset, high
    if target == NULL or not may_access(<Epochs>handle.client, target) or size <= 0 or not has_buffers(operation):
        return DECLINED
    if operation.action >= ACCUMULATE:
        if <uint64_t>operation.type >= TYPES or <uint64_t>operation.op >= OPS:
            return DECLINED
        kernel = &kernels[operation.type][OPS if operation.action == SWAP else operation.op]
        if not kernel.size or (kernel.numbers.op == OP_NO_OP and operation.action == ACCUMULATE):
            return DECLINED
        if multiply_overflows(size, kernel.size, &size) or overwrites_source(operation, size):
            return DECLINED
    if multiply_overflows(disp, target.unit, &offset) or add_overflows(offset, size, &high):
        return DECLINED
    if notification == NOT_NOTIFIED and run_mapped(target, operation, kernel.numbers, offset, size):
        return 0
    return run_transfer(handle, target, operation, kernel.numbers, offset, size, notification)


cdef int run_transfer(Handle handle, Target *target, const Operation *operation, Operator operator, i64 offset,
                      i64 size, i64 notification) noexcept nogil:
    cdef Transfer transfer
    cdef CounterBlock counters
    describe(&transfer, operation, operator, offset, size)
    counters.mapped = NULL
    if notification != NOT_NOTIFIED:
        counters = counters_of(target)
        if not 0 <= notification < counters.count:  # or they have yet to be found
            return DECLINED
        transfer.notify, transfer.counters = counter_offset(notification), counters.remote
    if submit_waiting(target, &transfer) == DONE and count_mapped(target, &transfer, counters.mapped) == DONE:
        return 0
    return go_on_with_gil(handle, <Peer>target.peer, &transfer, operation.action, notification)


cdef int go_on_with_gil(Handle handle, Peer peer, Transfer *transfer, i64 action, i64 notification) noexcept with gil:
    try:
        with cython.critical_section(package_lock):
            return go_on(handle, peer, transfer, action, notification)
    except BaseException as error:
        return handle.fail(error)


cdef int go_on(Handle handle, Peer peer, Transfer *transfer, i64 action, i64 notification) except -1:
    _owners = adopt(transfer)
    try:
        keep_mpi_going(handle.domain)
        handle.domain.require_open()
        if notification == NOT_NOTIFIED:
            return start_transfer(peer, transfer)
        return (<Epochs>handle.client).counters().with_notification(peer, transfer, notification)
    except MPI.Exception as error:
        return handle.owner._failed(METHODS[action] + "_notify" * (notification != NOT_NOTIFIED), error)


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
    cdef bint may_poll = call == SYNC or call >= GET_NOTIFY_VALUE
    cdef int status = make_progress(handle) if may_poll and is_time_to_make_progress() else 0
    if status or (call <= SYNC and has_flushed(handle, call, first)):
        return status
    if call >= GET_NOTIFY_VALUE and has_counted(handle, call, first, second, found):
        return 0
    return synchronise_with_gil(handle, call, first, second, third, found)


cdef int synchronise_with_gil(Handle handle, i64 call, i64 first, i64 second, i64 third, i64 *found) noexcept with gil:
    try:
        name, parameters = CALLS[call]
        result = getattr(handle.owner, name)(*(first, second, third)[:len(parameters)])
        if result is not None:
            found[0] = result
    except BaseException as error:
        return handle.fail(error)
    return 0


cdef inline bint has_flushed(Handle handle, i64 call, i64 rank) noexcept nogil:
    """False if the call needs the GIL, as any mistake does."""
    cdef Target *target = known_target(handle, rank) if call <= FLUSH_LOCAL else NULL
    if handle.peers == NULL or handle.domain.closed is not None or peek(&handle.domain.requests):
        return False
    if call == SYNC:
        fence()
        return True
    if (call <= FLUSH_LOCAL and target == NULL) or not may_flush(<Epochs>handle.client, target):
        return False
    if target:
        return flush(target, call == FLUSH_LOCAL, False) == DONE
    return flush_dirty(&handle.domain.origin, call == FLUSH_LOCAL_ALL, COMPLETE | REPORT, False) == DONE


cdef bint has_counted(Handle handle, i64 call, i64 index, i64 value, i64 *found) noexcept nogil:
    """Likewise, for a call on a notification counter of this rank's."""
    cdef Target *own = known_target(handle, handle.domain.rank) if handle.peers else NULL
    cdef Waiter waiter
    if own == NULL:
        return False
    cdef CounterBlock counters = counters_of(own)
    if counters.mapped == NULL or not 0 <= index < counters.count:
        return False
    cdef i64 *counter = <i64 *>(counters.mapped + counter_offset(index))
    found[0] = exchange(counter, 0) if call == RESET_NOTIFY_VALUE else load(counter)
    if call != WAIT_NOTIFY:
        return True
    begin(&waiter, <Bell *>counters.mapped)
    waiter.has_gil = False
    while found[0] < value and not pause(&waiter, handle.domain.team, ANYONE):
        if counters_of(own).mapped != counters.mapped:  # they have been replaced
            break
        found[0] = load(counter)
    end(&waiter)
    return found[0] >= value


# For Numba, which links by name.
ADDRESSES = {"osc_rdma_operate": <size_t>operate, "osc_rdma_synchronise": <size_t>synchronise}
UNNOTIFIED = NOT_NOTIFIED
