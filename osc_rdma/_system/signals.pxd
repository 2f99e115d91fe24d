ctypedef int (*Step)(void *argument) except -1

cdef int defer() except -1
cdef void defer_compiled() noexcept
cdef int resume() except -1
cdef bint may_run_python() except -1
cdef int run_anyway(Step step, void *argument) except -1
cdef int overdue() noexcept
