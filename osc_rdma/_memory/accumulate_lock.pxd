# The accumulate lock: whoever changes an element holds the stripe of the target's control block that covers it.
# Stripes are taken in rising order. These calls never wait, so the agent uses them too.

from osc_rdma._datatypes.layout cimport Fragment, Operator
from osc_rdma._datatypes.reduction cimport Operands, operate, operate_inline
from osc_rdma._memory.control cimport Control
from osc_rdma._system.atomics cimport compare_swap, i64, peek, relax, release

cdef extern from * nogil:
    int trailing_zeros "__builtin_ctz"(unsigned value)

cdef enum:
    STRIPES = 16
    STRIPE_SHIFT = 14  # each 16 KiB of displacements has the next stripe
    ALL_STRIPES = 0xffff
    # Device memory has a stripe apart: its holder may wait for a target whose agent is waiting for another stripe.
    DEVICE_STRIPE = 0x10000
    SPINS = 256
    HELD_HERE = -1  # in a stripe, from a holder that maps the memory; other holders write their rank plus one


cdef inline unsigned stripes_of(i64 low, i64 high) noexcept nogil:
    """The stripes that cover displacements `low` to `high`, as a mask."""
    cdef i64 count = ((high - 1) >> STRIPE_SHIFT) - (low >> STRIPE_SHIFT) + 1
    if count >= STRIPES:
        return ALL_STRIPES
    cdef unsigned mask = ((1u << count) - 1) << ((low >> STRIPE_SHIFT) & (STRIPES - 1))
    return (mask | mask >> STRIPES) & ALL_STRIPES


cdef inline bint lock_stripes(Control *control, unsigned stripes) noexcept nogil:
    """Take all or none. Those already taken are kept for a few spins, lest narrow accumulates starve a wide one."""
    cdef unsigned left = stripes
    cdef int spins = SPINS
    cdef i64 *word
    while left:
        word = &control.stripes[trailing_zeros(left)][0]
        while compare_swap(word, 0, HELD_HERE):
            while spins and left != stripes and peek(word):
                spins -= 1
                relax()
            if not spins or left == stripes:
                unlock_stripes(control, stripes & ~left)
                return False
            spins -= 1
        left &= left - 1
    return True


cdef inline void unlock_stripes(Control *control, unsigned mask) noexcept nogil:
    while mask:
        release(&control.stripes[trailing_zeros(mask)][0], 0)  # pairs with the next holder's compare-and-swap
        mask &= mask - 1


cdef inline bint operate_locked(Control *control, unsigned stripes, Operator operator, const Fragment *fragment,
                                i64 shift, Operands operands) noexcept nogil:
    """Accumulate into memory that has addresses here. False, with nothing done, if a stripe is busy."""
    if not lock_stripes(control, stripes):
        return False
    if fragment.blocks:
        operate(operator, fragment, shift, operands)
    else:
        operate_inline(operator, <char *>(fragment.address + shift), operands, fragment.bytes)
    unlock_stripes(control, stripes)
    return True
