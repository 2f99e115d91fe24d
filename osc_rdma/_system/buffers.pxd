# Use this in place of a typed memoryview, which adds about 25,000 lines of C to each module that has one.

from cpython.buffer cimport PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer


cdef inline void *writable_address(object buffer) except? NULL:
    """Of a contiguous buffer, which the caller must keep from being freed or resized."""
    cdef Py_buffer view
    PyObject_GetBuffer(buffer, &view, PyBUF_WRITABLE)
    cdef void *address = view.buf
    PyBuffer_Release(&view)
    return address
