cdef struct Hook:
    # Neither may block, take the GIL or call MPI.
    bint (*step)() noexcept nogil       # returns whether it has lately had work
    bint (*is_wanted)() noexcept nogil  # whether work can come


cdef int install(Hook hook) except -1
cpdef void renew() noexcept
