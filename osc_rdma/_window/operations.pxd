from cpython.ref cimport PyObject

from osc_rdma._system.atomics cimport i64
from osc_rdma._transports.endpoint cimport Kind
from osc_rdma._window.epochs cimport Window


cdef struct Call:
    # The arguments of an operation, borrowed. Those that it doesn't have, or that were left out, are null.
    PyObject *origin
    PyObject *compare
    PyObject *result
    PyObject *rank
    PyObject *target
    PyObject *op
    PyObject *notification
    bint wait


cdef int put_or_get(Window window, Kind kind, const Call *call) except -1
cdef int accumulate(Window window, const Call *call) except -1
cdef int single_element(Window window, const Call *call) except -1
cdef i64 counter_offset(i64 count, i64 index, int rank) except -1
