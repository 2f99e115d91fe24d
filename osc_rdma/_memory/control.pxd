# The control block: the words that each rank keeps for each window, and that its peers change with atomics.
# Words that different parties write lie on different cache lines.

from osc_rdma._memory.table cimport Anchor
from osc_rdma._system.atomics cimport Bell, compare_swap, i64, release

cdef extern from * nogil:
    int trailing_zeros "__builtin_ctz"(unsigned value)

cdef enum:
    STRIPES = 16
    STRIPE_SHIFT = 14  # each 16 KiB of displacements has the next stripe
    ALL_STRIPES = 0xffff
    # Device memory has a stripe apart: its holder may wait for a target whose agent is waiting for another stripe.
    DEVICE_STRIPE = 0x10000
    STRIPE_WORDS = 17
    ROUNDS = 32
    POSTS_A_WORD = 62
    HELD_HERE = -1  # in a stripe, from a holder that maps it; other holders write their rank plus one


cdef struct Door:
    # A lock and its queue: see claims.pyx.
    i64 state                 # counts the holders and the waiters
    i64 arrivals, departures  # count those who have joined the queue, and left it


cdef struct Control:
    Bell bell
    i64 pins       # views that peers have of this rank's memory
    i64[5] padding0
    Door lock
    i64[5] padding1
    Door gate      # between `Lock_all` and exclusive locks; only that of a host's first rank is used
    i64[5] padding2
    i64 completes
    i64[7] padding3
    Anchor anchor
    i64[STRIPE_WORDS][8] stripes
    i64[2][ROUNDS] fences
    i64[1] posts   # a bit for each rank


cdef inline unsigned stripes_of(i64 low, i64 high) noexcept nogil:
    """The accumulate locks that cover displacements `low` to `high`, as a mask."""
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
