# The control block: the words that each rank keeps for each window, and that its peers change with atomics.
# Words that different parties write lie on different cache lines.

from osc_rdma._memory.region_table cimport Anchor
from osc_rdma._system.atomics cimport Bell, i64

cdef enum:
    STRIPE_WORDS = 17  # see accumulate_lock.pxd
    ANNOUNCERS = 32
    CALLS = 16
    ROUNDS = 32
    POSTS_A_WORD = 62


cdef struct LockWord:
    # A lock and its queue: see lock_protocol.pyx.
    i64 state                 # counts the holders and the waiters
    i64 arrivals, departures  # count those who have joined the queue, and left it
    i64 stuck_holder          # a rank plus one, which has held the lock word during a long wait of its own


cdef struct Meeting:
    # When a process first found a waiter at the head of a queue. There is one for readers and one for writers.
    i64 departed, time


cdef struct Call:
    # Where a waiter that is far back in the queue of a rank's lock hears that only one writer is left ahead of it.
    Bell bell
    i64 writers  # the count of writers in the ticket that was called last
    i64[5] padding


cdef struct Control:
    Bell bell
    i64 pins       # views that peers have of this rank's memory
    i64 label      # of this rank's long wait: see _diagnosis/hangs/deadlocks.py
    i64[4] padding0
    LockWord lock
    Meeting[2] met_at_lock  # only the rank's own server uses these
    LockWord host_lock  # between `Lock_all` and exclusive locks; only that of a host's first rank is used
    Meeting[2] met_at_host_lock
    i64 completes
    i64 stuck_origin  # a rank plus one, which has owed a `Complete` during a long wait of its own
    i64 entered, applied, posted  # only in the domain of a ledger: see _diagnosis/races/ledger.pyx
    i64[3] padding1
    Anchor anchor
    i64[STRIPE_WORDS][8] stripes
    i64[8] announcers  # in the first: a bit for each line below that has ever been used
    i64[ANNOUNCERS][8] announced
    Call[CALLS] calls
    i64[2][ROUNDS] fences
    i64[1] posts   # a bit for each rank
