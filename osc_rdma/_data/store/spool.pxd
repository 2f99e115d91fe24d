cimport numpy as cnp

from osc_rdma._system.atomics cimport i64


cdef class Spool:
    cdef char *data
    cdef i64 size, capacity, released

    cdef char *extend(self, i64 count) except NULL
    cdef int add_array(self, cnp.ndarray array) except -1
