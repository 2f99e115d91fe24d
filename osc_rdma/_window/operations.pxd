from cpython.ref cimport PyObject

from osc_rdma._transports.transfer cimport Kind
from osc_rdma._window.epochs cimport Epochs


cdef struct Call:
    # The arguments of an operation, borrowed. Those that it doesn't have, or that were left out, are null.
    PyObject *origin
    PyObject *compare
    PyObject *result
    PyObject *rank
    PyObject *target
    PyObject *op
    PyObject *notification
    PyObject *completion


cdef int put_or_get(Epochs window, Kind kind, const Call *call) except -1
cdef int accumulate(Epochs window, const Call *call) except -1
cdef int single_element(Epochs window, const Call *call) except -1
