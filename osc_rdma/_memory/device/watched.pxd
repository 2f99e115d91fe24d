from osc_rdma._memory.device.streams cimport Gpu, Stream
from osc_rdma._system.atomics cimport i64
from osc_rdma._system.wait cimport Progress


cdef class WatchedWords:
    cdef Gpu gpu
    cdef object block
    cdef dict addresses  # of the block, by GPU
    cdef dict tickets    # by stream: that of its last wait

    cdef int add_wait(self, Stream stream, i64 offset, i64 value, owner) except -1
    cdef int wait(self, Progress progress) except -1
    cdef int close(self) except -1
