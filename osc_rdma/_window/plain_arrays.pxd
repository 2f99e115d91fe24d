# NumPy arrays whose own fields say all that a transfer must know, so that no buffer has to be asked for.

cimport numpy as cnp
from cpython.object cimport Py_TYPE
from cpython.ref cimport PyObject

from osc_rdma._system.atomics cimport i64

cdef enum:
    NUMBERS = 24  # NumPy's type numbers up to half precision
    CONTIGUOUS = 3  # either of NumPy's flags


cdef inline bint is_plain_array(object thing, bint writable) noexcept:
    if <PyObject *>Py_TYPE(thing) != <PyObject *>cnp.ndarray:
        return False
    cdef int flags = cnp.PyArray_FLAGS(<cnp.ndarray>thing)
    return (
        flags & CONTIGUOUS and flags & cnp.NPY_ARRAY_ALIGNED and (flags & cnp.NPY_ARRAY_WRITEABLE or not writable)
        and (cnp.PyArray_TYPE(<cnp.ndarray>thing) <= cnp.NPY_CLONGDOUBLE
             or cnp.PyArray_TYPE(<cnp.ndarray>thing) == cnp.NPY_FLOAT16)
        and cnp.PyArray_ISNOTSWAPPED(<cnp.ndarray>thing)
    )


cdef inline i64 length_of(cnp.ndarray array) noexcept:
    cdef i64 length = 1
    cdef int axis
    for axis in range(cnp.PyArray_NDIM(array)):
        length *= cnp.PyArray_DIM(array, axis)
    return length
