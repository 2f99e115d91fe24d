cdef void *optional(const char *name) noexcept
cdef void *required(const char *name) except NULL
