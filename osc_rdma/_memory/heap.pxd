from osc_rdma._system.atomics cimport i64

cdef enum Contents:
    ANY       # about to be written in full, most likely
    ZEROS     # pages come as they are touched
    WINDOW    # zeros too, whose pages must be placed by their first writer and must return when they are freed


cdef char *allocate(i64 size, i64 alignment, Contents contents, bint is_private) noexcept
cdef bint free(char *memory) noexcept
cdef i64 size_of(char *memory) noexcept
cdef bint resize(char *memory, i64 size) noexcept
