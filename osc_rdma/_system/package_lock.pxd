cdef extern from *:
    """
    #ifdef Py_GIL_DISABLED
    #define OSC_FREE_THREADED 1
    #else
    #define OSC_FREE_THREADED 0
    #endif
    """
    const bint FREE_THREADED "OSC_FREE_THREADED"

cdef object package_lock  # held by `with cython.critical_section(package_lock)`
