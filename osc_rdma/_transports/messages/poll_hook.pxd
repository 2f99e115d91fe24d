# Whether a thread that waits in the MPI can be left to serve requests, from the MPI's own loop of polling.
#
# That thread spins anyway, and an agent on its processor would get only half the time. But nothing tells us when it
# leaves the MPI. So the agent stands back only from a wait that has lasted long, and only for a part of that time.
# These words are hints: one that is out of date delays a request, and no more.

from osc_rdma._system.atomics cimport i64, now, peek, poke

cdef enum:  # nanoseconds
    LONGEST_POLL_GAP = 50_000  # within one wait
    LONG_WAIT = 200_000
    LINGER = 2_000_000         # after the last request; from then on, the MPI's polls cost nothing


cdef struct PollHook:
    i64 requested   # when a request was last served, or 0 if that is long ago
    i64 began       # when the wait did
    i64 polled      # when it last polled
    i64 resumed     # when the agent last gave it the processor back
    i64 is_serving


cdef inline bint begin_poll(PollHook *hook) noexcept nogil:
    """Whether to look for requests. If so, `end_poll` follows."""
    if not peek(&hook.requested):
        return False
    cdef i64 time = now()
    if time - max(peek(&hook.polled), peek(&hook.resumed)) > LONGEST_POLL_GAP:
        poke(&hook.began, time)
    if time - peek(&hook.requested) > LINGER:
        poke(&hook.requested, 0)
        return False
    poke(&hook.polled, time)
    poke(&hook.is_serving, 1)
    return True


cdef inline void end_poll(PollHook *hook, bint has_worked) noexcept nogil:
    if has_worked:
        poke(&hook.polled, now())
        poke(&hook.requested, peek(&hook.polled))
    poke(&hook.is_serving, 0)


cdef inline i64 length_of_wait(PollHook *hook, i64 time) noexcept nogil:
    """Zero unless a thread is polling now, or was until the agent took its processor."""
    if not peek(&hook.is_serving) and time - peek(&hook.polled) > LONGEST_POLL_GAP:
        return 0
    return time - peek(&hook.began)


cdef inline void excuse_gap(PollHook *hook) noexcept nogil:
    """When the agent gives back the processor that it took from a wait."""
    poke(&hook.resumed, now())
