from osc_rdma._system.atomics cimport i64
from osc_rdma._window.epochs cimport Window


cdef i64 value_of(Window window, int index, bint reset) except? -1
cdef i64 wait_for(Window window, int index, i64 value) except? -1
