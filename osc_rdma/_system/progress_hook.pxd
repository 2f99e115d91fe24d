cdef enum Outcome:
    NEEDED     # lately
    IDLE
    NEEDLESS   # until the next window is made

ctypedef Outcome (*Step)() noexcept nogil


cdef int install(Step step) except -1
cpdef void renew() noexcept
