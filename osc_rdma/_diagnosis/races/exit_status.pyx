"""Turn an exit status of 0 into 1. That comes after the end of Python.

glibc lets an exit handler call `exit` again, and goes on with the other handlers. MPICH takes leave of its launcher in
one of those; without that, the launcher would kill the ranks that are still at work.
"""

from libc.stdlib cimport exit
from posix.types cimport pid_t
from posix.unistd cimport getpid

cdef extern from "<stdlib.h>":
    int on_exit(void (*function)(int status, void *argument) noexcept nogil, void *argument)

cdef pid_t failing = 0  # a forked child keeps its own status


cdef void fail(int status, void *argument) noexcept nogil:
    if status == 0 and getpid() == failing:
        exit(1)


def fail_at_exit():
    global failing
    if not failing:
        failing = getpid()
        on_exit(fail, NULL)
