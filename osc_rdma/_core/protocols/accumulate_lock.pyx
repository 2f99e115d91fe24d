"""Wait for the accumulate lock, whose stripes _memory/accumulate_lock.pxd describes."""

from osc_rdma._core.sync.remote_counters cimport layout, offset_of
from osc_rdma._memory.accumulate_lock cimport HELD_HERE, lock_stripes, trailing_zeros, unlock_stripes
from osc_rdma._system.atomics cimport compare_swap, relax
from osc_rdma._system.wait cimport ANYONE, Waiter, begin, end, pause

cdef enum:
    SPINS = 256  # attempts


cdef int wait_for_stripes(Progress progress, Control *control, unsigned stripes, unsigned busy) except -1:
    """Take the stripes `busy` too, given the rest of `stripes`. On failure, hold none."""
    cdef Waiter waiter
    begin(&waiter, NULL)
    try:
        while busy := spin_for(control, stripes, busy):
            unlock_stripes(control, stripes & ~busy)  # a pause may sleep, or run a signal handler
            pause(&waiter, progress, ANYONE)
            busy = stripes
    finally:
        end(&waiter)
    return 0


cdef unsigned spin_for(Control *control, unsigned stripes, unsigned busy) noexcept:
    """Keep the first stripes a moment, lest narrow accumulates starve a wide one. Return those not taken."""
    for _ in range(SPINS):
        busy = lock_stripes(control, busy)
        if not busy or busy == stripes:
            break
        relax()
    return busy


cdef inline i64 stripe_offset(unsigned stripes) noexcept:
    return offset_of(&layout().stripes[trailing_zeros(stripes)][0])


cdef int lock_as(RemoteCounters control, unsigned stripes, i64 holder) except -1:
    """For a holder that keeps the stripes over round trips. After an exception, `unlock_as` must follow."""
    cdef Waiter waiter
    cdef i64 old
    begin(&waiter, NULL)
    try:
        while stripes:
            if control.mapped:
                old = compare_swap(<i64 *>(control.mapped + stripe_offset(stripes)), 0, holder)
            else:
                old = control.endpoint.finish(
                    control.endpoint.compare_swap(control.remote, stripe_offset(stripes), 0, holder))
            if old:
                pause(&waiter, control.progress, ANYONE if old == HELD_HERE else old - 1)
            else:
                stripes &= stripes - 1
    finally:
        end(&waiter)
    return 0


cdef int unlock_as(RemoteCounters control, unsigned stripes, i64 holder) except -1:
    """Release those of the stripes that `holder` has: after an interrupt, it can't know which."""
    while stripes:
        if control.mapped:
            compare_swap(<i64 *>(control.mapped + stripe_offset(stripes)), holder, 0)
        else:
            control.endpoint.compare_swap(control.remote, stripe_offset(stripes), holder, 0)
        stripes &= stripes - 1
    return 0 if control.mapped else control.endpoint.send()
