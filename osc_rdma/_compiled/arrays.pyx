"""A `GlobalArray`'s calls for Numba. An element or a row takes no GIL; all else goes to the array's methods."""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from cpython.ref cimport PyObject
from libc.string cimport memcpy, memset

from osc_rdma._compiled.handles cimport (
    ACCUMULATE, FETCH, GET, PUT, SWAP, Handle, Operation, adopt, data_of, describe, is_time_to_make_progress,
    known_target, make_progress, numba_keeper, run_mapped,
)
from osc_rdma._core.flush cimport flush, order_mapped
from osc_rdma._core.submit cimport start_transfer, submit_waiting
from osc_rdma._core.target cimport Peer, Target
from osc_rdma._data.array.distribution cimport MOST_AXES, Distribution, Location, descend, from_start
from osc_rdma._data.array.write_buffer cimport (
    Lane, WriteBuffer, append, count_bypass, enter_lane, is_settled, leave_lane, may_bypass,
)
from osc_rdma._data.ranks cimport require_usable
from osc_rdma._datatypes.layout cimport Operator, contiguous
from osc_rdma._system.atomics cimport acquire, i64, release
from osc_rdma._system.package_lock cimport package_lock
from osc_rdma._transports.keeper cimport Kept, as_object, let_go, new_block
from osc_rdma._transports.transfer cimport MAPPED, Transfer

import numpy as np

from osc_rdma._compiled import handles as _handles
from osc_rdma._data.array import operators
from osc_rdma._data.libraries import on_host

cnp.import_array()

cdef enum:
    NOT_DONE = -1  # in place of a status: the call needs `call_method`
    OWNER = SWAP + 1  # a further action
    ARRAY_WORDS = 5   # of one of Numba's arrays, before its shape and strides. The first is its keeper's record

cdef tuple ops = operators.OPS, dtypes = _handles.DTYPES
cdef Lane closed_lane
cdef int (*adapt)(object array, void *native) noexcept


cdef struct Argument:
    # A number or an array. All fields are words, so that Numba can fill them in.
    i64 type, ndim  # the first is a place in `DTYPES`; the second is negative for a number
    char *data
    void *owner
    cnp.npy_intp *shape
    cnp.npy_intp *strides


@cython.final
@cython.internal
@cython.no_gc
cdef class Client:
    cdef Distribution distribution
    cdef WriteBuffer buffer
    cdef i64 has_local
    cdef i64[ARRAY_WORDS + 2 * MOST_AXES] local  # as Numba's array

    def __dealloc__(self):
        if self.has_local:
            numba_keeper.let_go(<void *>self.local[0])
        if self.buffer is not None:
            with cython.critical_section(package_lock):
                self.buffer.handles -= 1
                if not self.buffer.batches:  # another thread may have ended the batch during this caller's last write
                    self.buffer.settle()


def handle_of(array):
    if array._device:
        raise TypeError("compiled code cannot use an array whose block is on a GPU")
    cdef Client client = Client.__new__(Client)
    domain, client.distribution, buffer = array._domain, array._distribution, array._buffer
    with cython.critical_section(package_lock):
        client.buffer = buffer
        client.buffer.handles += 1
        return Handle(array, domain, client)


def use_adapter(size_t address):
    """That of the function which makes one of Numba's arrays from one of NumPy's."""
    global adapt
    adapt = <int (*)(object, void *) noexcept>address


cdef inline bint locate(Distribution distribution, const i64 *index, i64 named, Location *place) noexcept nogil:
    """False if the index is out of bounds."""
    cdef i64 axis, number
    place[0] = Location(0, 0)
    for axis in range(named):
        number = from_start(&distribution.axes[axis].parts, index[axis])
        if number < 0:
            return False
        descend(place, &distribution.axes[axis], number)
    return True


cdef inline bint add_record(Client client, Lane *lane, i64 kernel, const i64 *index, i64 named, const char *values,
                            i64 size) noexcept nogil:
    """A put has a negative `kernel`."""
    cdef i64 axis
    for axis in range(named):
        if from_start(&client.distribution.axes[axis].parts, index[axis]) < 0:
            return False
    return append(lane, client.buffer.replace if kernel < 0 else kernel, index, named, values, size)


cdef const Lane *lane_of(Handle handle) noexcept nogil:
    """That to which Numba's code may add records itself."""
    return &(<Client>handle.client).buffer.own if handle.peers else &closed_lane


cdef int access(Handle handle, const Operation *operation, const i64 *index, i64 named, i64 kernel) noexcept nogil:
    """Of all that the first `named` axes' indices select. Return 0, an MPI error class, or NOT_DONE.

    `kernel` has the operator's number and, from bit 8, the type's; a put's is negative. The operands
    have the array's dtype.
    """
    cdef i64 size = operation.count * (<Client>handle.client).distribution.itemsize
    cdef bint is_batched = operation.action in (PUT, ACCUMULATE) and acquire(&(<Client>handle.client).buffer.batches)
    if not size or handle.peers == NULL or handle.domain.closed is not None:
        return make_progress(handle) or NOT_DONE
    if not is_batched or may_bypass((<Client>handle.client).buffer):
        return access_at_once(handle, operation, index, named, kernel, is_batched)
    cdef Lane *lane = enter_lane((<Client>handle.client).buffer)
    cdef bint is_taken = add_record(<Client>handle.client, lane, kernel, index, named, data_of(&operation.origin), size)
    leave_lane((<Client>handle.client).buffer, lane)
    return 0 if is_taken else make_progress(handle) or NOT_DONE


cdef inline int access_at_once(Handle handle, const Operation *operation, const i64 *index, i64 named, i64 kernel,
                               bint is_batched) noexcept nogil:
    """The elements must lie in a row in one owner's memory."""
    cdef int status = make_progress(handle) if is_time_to_make_progress() else 0
    cdef i64 axis, size = operation.count * (<Client>handle.client).distribution.itemsize
    cdef Location place
    cdef Operator operator
    if status or not is_settled((<Client>handle.client).buffer):
        return status or NOT_DONE
    memset(&operator, 0, sizeof(operator))
    if kernel >= 0:
        operator.op, operator.type = kernel & 255, kernel >> 8
    if is_batched:
        count_bypass((<Client>handle.client).buffer)
    if not locate((<Client>handle.client).distribution, index, named, &place):
        return NOT_DONE
    for axis in range(named, (<Client>handle.client).distribution.ndim):
        if not (<Client>handle.client).distribution.axes[axis].is_whole:
            return NOT_DONE
    cdef Target *target = known_target(handle, place.owner)
    if target == NULL:
        return NOT_DONE
    if not run_mapped(target, operation, operator, place.element * size, size):
        return NOT_DONE if is_batched else run_transfer(handle, target, operation, operator, place.element * size, size)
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
            return NOT_DONE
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


cdef int find_owner(Handle handle, const i64 *index, i64 named) noexcept nogil:
    """The rank, or NOT_DONE."""
    cdef Location place
    if (<Client>handle.client).distribution.axes[named - 1].rank_step != 1:  # a later axis is split
        return NOT_DONE
    return place.owner if locate((<Client>handle.client).distribution, index, named, &place) else NOT_DONE


cdef int find_local(Handle handle, void *native) noexcept nogil:
    """Give the caller a reference to the view of this rank's block."""
    cdef bint is_ready = acquire(&(<Client>handle.client).has_local)  # pairs with the release in `adapt_local`
    is_ready = is_ready and handle.domain is not None and handle.domain.closed is None
    if not is_ready or not is_settled((<Client>handle.client).buffer):
        if adapt_local(handle):
            return 1
    numba_keeper.hold(<void *>(<Client>handle.client).local[0])
    memcpy(native, (<Client>handle.client).local, (ARRAY_WORDS + 2 * (<Client>handle.client).distribution.ndim) * 8)
    return 0


cdef int adapt_local(Handle handle) noexcept with gil:
    cdef Client client = <Client>handle.client
    try:
        local = on_host(handle.owner.local)
        with cython.critical_section(package_lock):
            if not client.has_local:
                adapt(local, client.local)
                release(&client.has_local, True)
        return 0
    except BaseException as error:
        return handle.fail(error)


cdef int call_method(Handle handle, i64 action, i64 op, const Argument *arguments, i64 named, void *result,
                     i64 ndim) noexcept with gil:
    """The arguments are the index's `named` entries, and then any operands. `op` is a place in `operators.OPS`.

    `result` has room for a number, or with `ndim` for one of Numba's arrays.
    """
    cdef cnp.ndarray found
    try:
        PyErr_CheckSignals()  # the methods may run no bytecode
        array, index = handle.owner, tuple([object_of(&arguments[axis]) for axis in range(named)])
        if action == PUT:
            array[index] = object_of(&arguments[named])
            return 0
        if action == ACCUMULATE:
            array.accumulate(index, object_of(&arguments[named]), ops[op])
            return 0
        if action == GET:
            value = array[index]
        elif action == FETCH:
            value = array.fetch_op(index, object_of(&arguments[named]), ops[op])
        elif action == SWAP:
            value = array.compare_swap(index, object_of(&arguments[named + 1]), object_of(&arguments[named]))
        elif np.ndim(value := array.owner(index)) != ndim:
            raise ValueError(f"in compiled code `owner` needs an index for each axis that {array.grid} splits")
        found = np.asarray(value, order="C")
        if ndim:
            adapt(found, result)
        else:
            memcpy(result, cnp.PyArray_DATA(found), cnp.PyArray_ITEMSIZE(found))
        return 0
    except BaseException as error:
        return handle.fail(error)


cdef object object_of(const Argument *argument):
    """Numba gives Python's numbers the types of NumPy's widest. They count as Python's, which never wrap around."""
    cdef cnp.dtype dtype = dtypes[argument.type]
    cdef cnp.ndarray view = cnp.PyArray_New(
        cnp.ndarray, max(argument.ndim, 0), argument.shape, dtype.type_num, argument.strides, argument.data, 0, 0, None)
    if argument.ndim < 0:
        return view.item() if dtype.kind != b"c" and cnp.PyArray_ITEMSIZE(view) == 8 else view[()]
    if argument.owner:
        cnp.set_array_base(view, as_object(argument.owner, &numba_keeper))
    return view


# For Numba, which links by name.
ADDRESSES = {
    "osc_rdma_access": <size_t>access,
    "osc_rdma_lane_of": <size_t>lane_of,
    "osc_rdma_find_owner": <size_t>find_owner,
    "osc_rdma_find_local": <size_t>find_local,
    "osc_rdma_call_method": <size_t>call_method,
}
DECLINED = NOT_DONE
