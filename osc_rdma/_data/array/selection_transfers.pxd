cimport numpy as cnp

from osc_rdma._data.access cimport Access
from osc_rdma._data.array.selection cimport Selection
from osc_rdma._datatypes.layout cimport Span


cdef class OnDevice:
    cdef Span span
    cdef object buffer


cpdef int start(Access access, Selection selection, source, result, tuple operator=*,
                cnp.ndarray compare=*) except -1
