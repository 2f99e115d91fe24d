cimport numpy as cnp
from cpython.ref cimport PyObject

from osc_rdma._core.domain cimport Domain
from osc_rdma._core.protocols.mapped cimport access_mapped
from osc_rdma._core.target cimport Peer, Target, mapped_address
from osc_rdma._datatypes.layout cimport OP_NO_OP, Operator, contiguous
from osc_rdma._datatypes.reduction cimport Operands
from osc_rdma._system.atomics cimport acquire, i64, peek
from osc_rdma._transports cimport transfer as transfers
from osc_rdma._transports.transfer cimport Keeper, Kind, Transfer, begin_transfer

cdef extern from "Python.h" nogil:
    PyObject *Py_None
    PyObject **PySequence_Fast_ITEMS(PyObject *sequence)

cdef enum Action:
    PUT, GET, ACCUMULATE, FETCH, SWAP


cdef struct Buffer:
    char *data
    void *owner  # Numba's record of the array, or null where the caller sees that the memory lasts


cdef struct Operation:
    # All fields are words, so that Numba can fill them in.
    i64 action, type, op  # for an array, `access` of arrays.pyx says what they are
    i64 count  # elements, or bytes for a put or a get of a window
    Buffer origin, compare, result


cdef class Handle:
    cdef readonly object owner   # a `Win` or a `GlobalArray`
    cdef Domain domain           # None for a native or null window
    cdef object client           # the window's `Epochs`, or the array's `Distribution`
    cdef PyObject **peers        # the items of the domain's table
    cdef object held
    cdef public bint throws      # its errors, as Numba's do
    cdef object error            # or else the first, for `check`
    cdef readonly size_t ticket  # the address of a word that outlives the handle, and changes when it ends

    cdef int fail(self, error) noexcept


cdef Keeper numba_keeper

cdef int make_progress(Handle handle) noexcept nogil
cdef tuple adopt(Transfer *transfer)
cdef cnp.ndarray view_of(Buffer buffer, i64 count, cnp.dtype dtype)


cdef extern from * nogil:
    """
    /* In each module, and for each thread. */
    static __thread int osc_countdown __attribute__((unused));
    #define osc_is_time_to_make_progress() (--osc_countdown < 0 && (osc_countdown = 1024))
    """
    bint is_time_to_make_progress "osc_is_time_to_make_progress"()


cdef inline Target *known_target(Handle handle, i64 rank) noexcept nogil:
    """Null unless the domain is open, and this origin has connected to the rank."""
    if handle.peers == NULL or handle.domain.closed is not None or not 0 <= rank < handle.domain.size:
        return NULL
    cdef PyObject *peer = <PyObject *>acquire(<i64 *>&handle.peers[rank])  # pairs with the release in `Domain.add`
    return NULL if peer == Py_None else &(<Peer>peer).target


cdef inline Kind kind_of(const Operation *operation) noexcept nogil:
    return transfers.ACCUMULATE if operation.action >= ACCUMULATE else <Kind>operation.action


cdef inline bint overwrites_source(const Operation *operation, i64 size) noexcept nogil:
    cdef const char *source = operation.origin.data
    cdef const char *result = operation.result.data
    return operation.action >= FETCH and source < result + size and result < source + size


cdef inline char *data_of(const Buffer *buffer) noexcept nogil:
    return <char *>peek(<i64 *>&buffer.data)  # or the compiler loads two of Numba's fresh stores at once, which stalls


cdef inline bint run_mapped(Target *target, const Operation *operation, Operator operator, i64 offset,
                            i64 size) noexcept nogil:
    """A checked operation. False, with nothing done, if it needs a `Transfer`."""
    cdef Operands operands = Operands(
        data_of(&operation.origin), data_of(&operation.compare), data_of(&operation.result))
    cdef char *address = mapped_address(target, offset, size)
    return address and access_mapped(target, kind_of(operation), operator, address, offset, size, operands)


cdef inline void describe(Transfer *transfer, const Operation *operation, Operator operator, i64 offset,
                          i64 size) noexcept nogil:
    begin_transfer(transfer, kind_of(operation), NULL)
    transfer.operator, transfer.compare, transfer.keeper = operator, operation.compare.data, &numba_keeper
    contiguous(&transfer.target, offset, size, NULL)
    if operation.action == PUT or (operation.action != GET and operator.op != OP_NO_OP):
        contiguous(&transfer.source, <i64>operation.origin.data, size, <PyObject *>operation.origin.owner)
    if operation.action == GET or operation.action >= FETCH:
        contiguous(&transfer.result, <i64>operation.result.data, size, <PyObject *>operation.result.owner)
