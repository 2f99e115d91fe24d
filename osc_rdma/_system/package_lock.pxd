cdef extern from *:
    const bint FREE_THREADED "CYTHON_COMPILING_IN_CPYTHON_FREETHREADING"

cdef object package_lock  # held by `with cython.critical_section(package_lock)`
