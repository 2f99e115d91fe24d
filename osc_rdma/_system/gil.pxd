# For code that callers with and without the GIL share.

cdef extern from "Python.h" nogil:
    void *PyEval_SaveThread()
    void PyEval_RestoreThread(void *thread)

cdef enum:
    HOLD_GIL = 65536  # bytes; larger copies let other threads run


cdef inline void *release_gil(bint is_due) noexcept nogil:
    """`is_due` must be false unless the caller has the GIL. Return what `take_gil_back` needs."""
    return PyEval_SaveThread() if is_due else NULL


cdef inline void take_gil_back(void *thread) noexcept nogil:
    if thread:
        PyEval_RestoreThread(thread)
