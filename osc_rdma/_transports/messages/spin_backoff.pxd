# Whether to spin for the next request. A spin that finds none only takes time from the program, so after each such
# one, twice as many are skipped. All zeros is valid.

cdef enum:
    MOST_SKIPPED = 32


cdef struct Backoff:
    int skips, skips_left


cdef inline void note_catch(Backoff *backoff) noexcept nogil:
    backoff.skips = 0


cdef inline void note_miss(Backoff *backoff) noexcept nogil:
    """The first is forgiven, since every run of requests ends in one."""
    backoff.skips_left = backoff.skips
    backoff.skips = min(2 * backoff.skips + 1, <int>MOST_SKIPPED)


cdef inline void note_skip(Backoff *backoff) noexcept nogil:
    backoff.skips_left = max(backoff.skips_left - 1, 0)
