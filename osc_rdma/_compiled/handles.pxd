cimport numpy as cnp
from cpython.ref cimport PyObject

from osc_rdma._core.accumulate cimport SMALL, try_in_place
from osc_rdma._core.domain cimport IN_PLACE, Domain
from osc_rdma._core.target cimport Target, count_mapped
from osc_rdma._datatypes.layout cimport Operands, Operator, copy
from osc_rdma._system.atomics cimport acquire, i64, relax

cdef extern from "Python.h" nogil:
    PyObject *Py_None
    PyObject **PySequence_Fast_ITEMS(PyObject *sequence)

cdef enum:
    ATTEMPTS = 2000  # at a busy accumulate lock, before the wait that needs the GIL

cdef enum Action:
    PUT, GET, ACCUMULATE, FETCH, SWAP


cdef struct Buffer:
    char *data
    void *keeper  # Numba's record of the array, or null where the caller sees that the memory lasts


cdef struct Operation:
    # All fields are words, so that Numba can fill them in.
    i64 action, type, op
    i64 count  # elements, or bytes for a put or a get of a window
    Buffer origin, compare, result


cdef class Handle:
    cdef readonly object owner   # a `Win` or a `GlobalArray`
    cdef Domain domain           # None for a native or null window
    cdef object client           # the window's `Epochs`, or the array's `Distribution`
    cdef PyObject **targets      # the items of the domain's table
    cdef object dirty            # the domain's list
    cdef object held
    cdef object error            # the first
    cdef readonly size_t ticket  # the address of a word that outlives the handle, and changes when it ends

    cdef int fail(self, error) noexcept


cdef int attend(Handle handle) noexcept nogil
cdef cnp.ndarray view_of(Buffer buffer, i64 count, cnp.dtype dtype)


cdef extern from * nogil:
    """
    /* In each module, and for each thread. */
    static __thread int osc_countdown __attribute__((unused));
    #define osc_is_time_to_attend() (--osc_countdown < 0 && (osc_countdown = 1024))
    """
    bint is_time_to_attend "osc_is_time_to_attend"()


cdef inline PyObject *mapped_target(Handle handle, i64 rank) noexcept nogil:
    """Null unless the domain is open, and this origin has found the rank's memory to be mapped."""
    if handle.targets == NULL or handle.domain.closed is not None or not 0 <= rank < handle.domain.size:
        return NULL
    cdef PyObject *target = <PyObject *>acquire(<i64 *>&handle.targets[rank])  # pairs with the fence in `Domain.add`
    return target if target != Py_None and (<Target>target).mapped else NULL


cdef inline bint run_mapped(Handle handle, Target target, const Operation *operation, Operator operator, i64 offset,
                            i64 size) noexcept nogil:
    """An operation that has been checked. False, with nothing done, if it needs more than this."""
    cdef char *memory = <char *>(target.shift + offset)
    cdef Operands operands = Operands(operation.origin.data, operation.compare.data, operation.result.data)
    cdef int _attempt
    if operation.action == PUT:
        count_mapped(target, size)
        copy(memory, operands.source, size)
        return True
    if operation.action == GET:
        count_mapped(target, size)
        copy(operands.result, memory, size)
        return True
    if size > SMALL or handle.domain.accumulates != IN_PLACE or target.control.mapped == NULL:
        return False
    if operands.result and operands.source < operands.result + size and operands.result < operands.source + size:
        return False
    for _attempt in range(ATTEMPTS):
        if try_in_place(handle.domain, target, operator, offset, size, operands):
            return True
        relax()
    return False
