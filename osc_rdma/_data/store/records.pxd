cimport numpy as cnp

from osc_rdma._data.store.spool cimport Spool
from osc_rdma._system.atomics cimport i64

cdef enum:
    ALIGNMENT = 16  # of a record's arrays, from its start


cdef class RecordWriter:
    cdef Spool spool
    cdef object pickler

    cdef int add(self, value) except -1
    cdef int add_pickle(self, value) except -1


cdef cnp.ndarray plain_array(value)
cdef object load_record(char *record, i64 size, cnp.ndarray base)
