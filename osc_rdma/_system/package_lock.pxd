# Hold it by `with cython.critical_section(package_lock)`.
cdef object package_lock
