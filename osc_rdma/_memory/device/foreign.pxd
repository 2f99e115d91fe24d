from osc_rdma._memory.device.streams cimport Gpu, Stream
from osc_rdma._system.atomics cimport i64
from osc_rdma._system.wait cimport Progress


cdef class ForeignBuffer:
    cdef readonly i64 address, nbytes
    cdef readonly Gpu gpu    # whose kernels may write it, or None
    cdef i64 stream          # the array's current one, when this was made
    cdef object element      # DLPack's code, bits and lanes; or a `typestr`
    cdef object array, held, stream_owner
    cdef void *tensor        # DLPack's, if it must be deleted by us

    cdef ForeignBuffer renewed(self)
    cdef tuple stream_key(self)
    cdef int wait_for_kernels(self, Progress progress=*) except -1


cdef class DeviceBuffer(ForeignBuffer):
    pass


cdef bint is_array_like(thing) except -1
cdef ForeignBuffer acquire(array, bint writable)
cdef Stream stream_named(thing)
