cdef void throw(error) noexcept
cdef bint is_abandoned() noexcept nogil
cdef int leave_if_abandoned() except -1
