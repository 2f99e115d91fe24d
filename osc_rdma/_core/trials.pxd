# Which is quicker for a put or get of middling size: the origin's system call, or messages to an idle target.
#
# Messages copy twice, but take half the time between processors that share a cache, and far more between others.
# So both ways are timed, from the call to the completion, and the slower one gets an occasional turn. Zeros are valid.

from osc_rdma._system.atomics cimport i64

cdef enum:
    TRIED_BELOW = 524288  # bytes
    SIZES = 7             # classes, each of half the size of the one before
    TRY_OTHER_EVERY = 32


cdef struct Costs:
    i64 by_copier, by_messages  # nanoseconds for a MiB; zero until they are known
    i64 transfers


cdef struct Trials:
    Costs[2][SIZES] costs  # of puts and of gets
    i64 *running           # the cost that the unfinished transfer will tell of, or null
    i64 began, size


cdef inline Costs *costs_of(Trials *trials, bint is_get, i64 size) noexcept nogil:
    cdef int size_class = 0
    while size_class < SIZES - 1 and size << (size_class + 1) < TRIED_BELOW:
        size_class += 1
    return &trials.costs[is_get][size_class]


cdef inline bint are_messages_due(Costs *costs) noexcept nogil:
    costs.transfers += 1
    return (0 < costs.by_messages < costs.by_copier) != (costs.transfers % TRY_OTHER_EVERY == 0)


cdef inline void begin_trial(Trials *trials, i64 *cost, i64 size, i64 time) noexcept nogil:
    trials.running, trials.began, trials.size = cost, time, size


cdef inline void end_trial(Trials *trials, i64 time) noexcept nogil:
    """A cost falls at once but rises slowly, since any transfer may be held up by chance."""
    if trials.running == NULL:
        return
    cdef i64 old = trials.running[0], cost = (min(time - trials.began, <i64>1 << 30) << 20) // trials.size + 1
    trials.running[0] = old + (min(cost, 2 * old) - old) // 8 if 0 < old < cost else cost
    trials.running = NULL
