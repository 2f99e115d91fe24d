# The accumulate lock, in the target's control block. models/accumulate_lock.pml is its model.
#
# Whoever changes several elements, or one that is wide or unaligned, holds the stripes that cover them. A single
# element takes no lock, but one of the processor's atomics. It is announced meanwhile, in a cache line of its origin's
# that has a count for each stripe. Each side first writes its own word and then reads the other's, so one gives way.
#
# These calls only spin for a moment, and by reading, so the agent uses them too.

from osc_rdma._datatypes.layout cimport Fragment, Operator
from osc_rdma._datatypes.reduction cimport Operands, is_single, operate, operate_atomically
from osc_rdma._memory.control cimport ANNOUNCERS, Control
from osc_rdma._system.atomics cimport (
    compare_swap, fetch_add, fetch_or, i64, load, peek, relax, release, trailing_zeros,
)
from osc_rdma._system.event_counts cimport failed_swaps

cdef enum:
    STRIPES = 16
    STRIPE_SHIFT = 14  # each 16 KiB of displacements has the next stripe
    STRIPE_BYTES = 16384
    ALL_STRIPES = 0xffff
    # Device memory has a stripe apart: its holder may wait for a target whose agent is waiting for another stripe.
    DEVICE_STRIPE = 0x10000
    SPINS = 128
    HELD_HERE = -1  # in a stripe, from a holder that maps the memory; other holders write their rank plus one
    SERVER = 31     # the announcer of the target's own server


cdef inline unsigned stripes_of(i64 low, i64 high) noexcept nogil:
    """The stripes that cover displacements `low` to `high`, as a mask."""
    cdef i64 count = ((high - 1) >> STRIPE_SHIFT) - (low >> STRIPE_SHIFT) + 1
    if count >= STRIPES:
        return ALL_STRIPES
    cdef unsigned mask = ((1u << count) - 1) << ((low >> STRIPE_SHIFT) & (STRIPES - 1))
    return (mask | mask >> STRIPES) & ALL_STRIPES


cdef inline bint spin_until_free(const i64 *stripe, int *spins) noexcept nogil:
    while peek(stripe) and spins[0] > 0:
        spins[0] -= 1
        relax()
    return spins[0] > 0


cdef inline bint is_announced(Control *control, unsigned stripes) noexcept nogil:
    """For their holder: whether a single element is being changed in any of these stripes."""
    cdef i64 announcers = load(&control.announcers[0])
    cdef unsigned left
    cdef int stripe
    while announcers:
        left = stripes & ALL_STRIPES
        while left:
            stripe = trailing_zeros(left)
            if <unsigned>(load(&control.announced[trailing_zeros(announcers)][stripe // 2]) >> stripe % 2 * 32):
                return True
            left &= left - 1
        announcers &= announcers - 1
    return False


cdef inline bint lock_stripes(Control *control, unsigned stripes) noexcept nogil:
    """Take all, in rising order, or none. The first are kept during the spins, lest narrow accumulates starve it."""
    cdef unsigned left = stripes
    cdef int spins = SPINS
    while left and spin_until_free(&control.stripes[trailing_zeros(left)][0], &spins):
        if compare_swap(&control.stripes[trailing_zeros(left)][0], 0, HELD_HERE) == 0:
            left &= left - 1
        else:
            fetch_add(&failed_swaps, 1)
            spins -= 1
    for _ in range(0 if left else SPINS):
        if not is_announced(control, stripes):
            return True
        relax()
    unlock_stripes(control, stripes & ~left)
    return False


cdef inline void unlock_stripes(Control *control, unsigned mask) noexcept nogil:
    while mask:
        release(&control.stripes[trailing_zeros(mask)][0], 0)  # pairs with the next holder's compare-and-swap, or load
        mask &= mask - 1


cdef inline bint operate_announced(Control *control, int announcer, int stripe, Operator operator, char *element,
                                   Operands operands) noexcept nogil:
    cdef i64 *count = &control.announced[announcer][stripe // 2]
    cdef i64 one = <i64>1 << stripe % 2 * 32
    cdef int spins = SPINS
    if not load(&control.announcers[0]) >> announcer & 1:
        fetch_or(&control.announcers[0], <i64>1 << announcer)
    while spin_until_free(&control.stripes[stripe][0], &spins):
        fetch_add(count, one)
        if not load(&control.stripes[stripe][0]):
            operate_atomically(operator, element, operands.source, operands.compare, operands.result)
            fetch_add(count, -one)
            return True
        fetch_add(count, -one)
        spins -= 1
    return False


cdef inline bint operate_locked(Control *control, unsigned stripes, int announcer, Operator operator,
                                const Fragment *fragment, i64 shift, Operands operands) noexcept nogil:
    """Accumulate into memory that has addresses here. False, with nothing done, if a stripe stays busy.

    With no `stripes`, the caller sees that nobody else does so. An `announcer` is any number, best a process's own.
    """
    cdef char *address = <char *>(fragment.address + shift)
    if not fragment.blocks and is_single(operator, <i64>address, fragment.bytes) and not stripes & (stripes - 1):
        if stripes:
            announcer &= ANNOUNCERS - 1
            return operate_announced(control, announcer, trailing_zeros(stripes), operator, address, operands)
        operate_atomically(operator, address, operands.source, operands.compare, operands.result)
        return True
    if stripes and not lock_stripes(control, stripes):
        return False
    operate(operator, fragment, shift, operands)
    unlock_stripes(control, stripes)
    return True
