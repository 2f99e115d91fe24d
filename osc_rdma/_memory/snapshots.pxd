from osc_rdma._system.atomics cimport i64

ctypedef void (*Visit)(char *start, i64 used, i64 capacity, bint is_private) noexcept nogil
ctypedef void (*Walk)(Visit visit) noexcept nogil  # over the blocks that are in use


cdef void take_at_fork(Walk walk, const i64 *private_blocks, i64 spare) noexcept
