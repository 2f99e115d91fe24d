# Whether to spin for the next request. A spin that finds none only takes time from the program, so after each such
# one, twice as many are skipped. All zeros is valid.

cdef enum:
    MOST_SKIPPED = 32


cdef struct Habit:
    int skips, skips_left


cdef inline void note_catch(Habit *habit) noexcept nogil:
    habit.skips = 0


cdef inline void note_miss(Habit *habit) noexcept nogil:
    """The first is forgiven, since every run of requests ends in one."""
    habit.skips_left = habit.skips
    habit.skips = min(2 * habit.skips + 1, <int>MOST_SKIPPED)


cdef inline void note_skip(Habit *habit) noexcept nogil:
    habit.skips_left = max(habit.skips_left - 1, 0)
