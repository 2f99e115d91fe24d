from osc_rdma._system.atomics cimport i64


cdef bint is_running() noexcept
cdef int wake_thread() except -1
cdef void note_self_served(i64 count) noexcept
