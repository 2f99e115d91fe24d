"""Turn an exit status of 0 into 1. That comes after the end of Python and of MPI, so no peer is cut short."""

from libc.stdio cimport fflush
from posix.types cimport pid_t
from posix.unistd cimport _exit, getpid

cdef extern from "<stdlib.h>":
    int on_exit(void (*function)(int status, void *argument) noexcept nogil, void *argument)

cdef pid_t failing = 0  # a forked child keeps its own status


cdef void fail(int status, void *argument) noexcept nogil:
    if status == 0 and getpid() == failing:
        fflush(NULL)
        _exit(1)


def fail_at_exit():
    global failing
    if not failing:
        failing = getpid()
        on_exit(fail, NULL)
