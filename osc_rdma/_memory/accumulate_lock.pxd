# The accumulate lock: whoever changes an element holds the stripe of the target's control block that covers it.
# Stripes are taken in rising order. These calls never wait, so the agent uses them too.
# The waits are in _core/protocols/accumulate_lock.pyx.

from osc_rdma._memory.control cimport Control
from osc_rdma._system.atomics cimport compare_swap, i64, release

cdef extern from * nogil:
    int trailing_zeros "__builtin_ctz"(unsigned value)

cdef enum:
    STRIPES = 16
    STRIPE_SHIFT = 14  # each 16 KiB of displacements has the next stripe
    ALL_STRIPES = 0xffff
    # Device memory has a stripe apart: its holder may wait for a target whose agent is waiting for another stripe.
    DEVICE_STRIPE = 0x10000
    HELD_HERE = -1  # in a stripe, from a holder that maps the memory; other holders write their rank plus one


cdef inline unsigned stripes_of(i64 low, i64 high) noexcept nogil:
    """The stripes that cover displacements `low` to `high`, as a mask."""
    cdef i64 count = ((high - 1) >> STRIPE_SHIFT) - (low >> STRIPE_SHIFT) + 1
    if count >= STRIPES:
        return ALL_STRIPES
    cdef unsigned mask = ((1u << count) - 1) << ((low >> STRIPE_SHIFT) & (STRIPES - 1))
    return (mask | mask >> STRIPES) & ALL_STRIPES


cdef inline unsigned lock_stripes(Control *control, unsigned mask) noexcept nogil:
    """Take stripes in rising order until one is busy. Return those not taken."""
    while mask and compare_swap(&control.stripes[trailing_zeros(mask)][0], 0, HELD_HERE) == 0:
        mask &= mask - 1
    return mask


cdef inline void unlock_stripes(Control *control, unsigned mask) noexcept nogil:
    while mask:
        release(&control.stripes[trailing_zeros(mask)][0], 0)  # pairs with the next holder's compare-and-swap
        mask &= mask - 1
