from osc_rdma._datatypes.layout cimport Span
from osc_rdma._memory.device.timeline cimport KERNELS, Callback, Copy, Job, Timeline
from osc_rdma._system.atomics cimport i64
from osc_rdma._system.wait cimport Progress

cdef enum:
    LEGACY_STREAM = 1
    MOST_LISTED = 1024  # copies in one launch


cdef class Gpu:
    cdef readonly int number, device
    cdef readonly i64 context
    cdef readonly i64 own_stream  # for work that has no array of the program's on the device
    cdef i64[KERNELS] kernels     # zeros until they are loaded
    cdef i64 words
    cdef list free_timelines
    cdef dict streams             # by handle

    cpdef int load_kernels(self) except -1
    cdef int open_timeline(self, Timeline *timeline, i64 stream) except -1
    cdef Stream stream(self, i64 handle)


cdef class Work:
    cdef i64 ticket, pinned_bytes
    cdef list held
    cdef Span result  # in host memory. Unless it has no bytes, it is filled from `packed` once the work has run
    cdef i64 packed


cdef class Stream:
    cdef Gpu gpu
    cdef Timeline timeline
    cdef object pending      # its `Work`, oldest first
    cdef i64 pinned_bytes    # that this holds
    cdef tuple failure       # the driver's status and what it answered; or None
    cdef Copy[MOST_LISTED] listed
    cdef int count           # of those
    cdef Work listing        # what they hold

    cdef i64 add_copy(self, Copy copy, owner) except -1
    cdef i64 add_job(self, Job *job, Work work) except -1
    cdef i64 add_kernel(self, int kernel, void *argument, i64 blocks, Work work) except -1
    cdef i64 add_step(self, Callback callback, i64 address, i64 value, owner) except -1
    cdef int push(self) except -1
    cdef bint has_reached(self, i64 ticket) except -1
    cdef int wait(self, i64 ticket, Progress progress) except -1
    cdef int make_room(self, Progress progress) except -1
    cdef int synchronize(self, Progress progress) except -1


cdef Work new_work(owner)
cdef object pinned(Gpu gpu, i64 size, i64 *address)
cdef Gpu gpu_numbered(int number)
cdef Gpu gpu_of_context(i64 context)
cpdef Gpu primary_gpu(int ordinal)
cpdef Gpu current_gpu()
