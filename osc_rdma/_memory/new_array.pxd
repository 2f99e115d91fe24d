# NumPy's constructor, for modules that have called `import_array`.

cimport numpy as cnp
from cpython.ref cimport Py_INCREF, PyTypeObject

cdef extern from "numpy/arrayobject.h":
    PyTypeObject PyArray_Type
    cnp.ndarray PyArray_NewFromDescr(PyTypeObject *kind, cnp.dtype dtype, int ndim, const cnp.npy_intp *shape,
                                     const cnp.npy_intp *strides, void *data, int flags, void *prototype)


cdef inline cnp.ndarray new_array(cnp.dtype dtype, int ndim, const cnp.npy_intp *shape, char *data):
    """In C order: a view of `data`, which the caller must give a base; or if that is null, an empty array."""
    cdef int flags = cnp.NPY_ARRAY_CARRAY if data else 0
    Py_INCREF(dtype)  # the call takes it
    return PyArray_NewFromDescr(&PyArray_Type, dtype, ndim, shape, NULL, data, flags, NULL)
