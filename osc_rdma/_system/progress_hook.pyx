"""Have the MPI call a step each time that it polls, as it does all the while that the program waits in it.

The standard has no way to ask for that. Open MPI has one, and MPICH from 4.3 on. Other MPIs call nothing.
MPICH's `Finalize` waits for every such hook to end, before it tells anyone. So there the hook ends when it has long
been idle, and the window calls renew it.
"""

import atexit

from posix.time cimport CLOCK_MONOTONIC_COARSE, clock_gettime, timespec

from osc_rdma._system.atomics cimport exchange, i64, peek, poke
from osc_rdma._system.mpi_library cimport optional

from mpi4py import MPI

ctypedef int (*AddToOpenMpi)(int (*poll)() noexcept nogil) noexcept nogil
ctypedef int (*AddToMpich)(int (*poll)(void *) noexcept nogil, void *state, int stream) noexcept nogil

cdef enum:
    NULL_STREAM = 0x3C000000
    GOES_ON = 0
    ENDS = 1
    MOST_IDLE_TICKS = 64  # of the coarse clock, in which the MPI has polled

cdef Hook step, is_wanted
cdef AddToMpich add_to_mpich = NULL
cdef i64 has_ended = 0, is_exiting = 0
cdef i64 idle_ticks = 0, last_tick = 0


cdef int in_open_mpi() noexcept nogil:
    step()
    return 0


cdef int in_mpich(void *unused) noexcept nogil:
    """MPICH calls this under a lock."""
    global idle_ticks, last_tick
    cdef timespec time
    cdef bint is_busy = step()
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time)
    idle_ticks = 0 if is_busy else idle_ticks + (time.tv_nsec != last_tick)
    last_tick = time.tv_nsec
    if is_wanted() and idle_ticks < MOST_IDLE_TICKS and not peek(&is_exiting):
        return GOES_ON
    idle_ticks = 0
    poke(&has_ended, 1)
    return ENDS


cdef int install(Hook new_step, Hook new_is_wanted) except -1:
    """Once. The first returns whether it has lately had work; the second, whether work can come."""
    global step, is_wanted, add_to_mpich
    cdef AddToOpenMpi add_to_open_mpi = <AddToOpenMpi>optional("opal_progress_register")
    step, is_wanted = new_step, new_is_wanted
    if add_to_open_mpi:
        add_to_open_mpi(in_open_mpi)
    elif MPI._sizeof(MPI.Comm) == sizeof(int):  # the standard's ABI has another null stream
        add_to_mpich = <AddToMpich>optional("MPIX_Async_start")
        poke(&has_ended, add_to_mpich != NULL)
        renew()
    return 0


cpdef void renew() noexcept:
    """From a thread that may call MPI.

    A poll in which a hook ends moves no message. So one that would end at once stays out, or it would starve the MPI.
    """
    if peek(&has_ended) and is_wanted() and not is_exiting and exchange(&has_ended, 0):
        with nogil:
            add_to_mpich(in_mpich, NULL, NULL_STREAM)


@atexit.register
def _end_at_once():
    poke(&is_exiting, 1)
