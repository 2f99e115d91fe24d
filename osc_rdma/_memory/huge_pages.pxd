from osc_rdma._system.atomics cimport i64


cdef void fill(char *start, i64 size) noexcept nogil
cdef void merge_when_full(char *start, i64 size) noexcept nogil
cdef void merge_now(char *start, i64 size) noexcept nogil
cdef void forget(char *start, i64 size) noexcept nogil
