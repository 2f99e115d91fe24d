ctypedef bint (*Hook)() noexcept nogil  # it must not block, take the GIL or call MPI

cdef int install(Hook new_step, Hook new_is_wanted) except -1
cpdef void renew() noexcept
