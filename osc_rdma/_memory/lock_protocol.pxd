from osc_rdma._memory.control cimport Call, Control, LockWord, Meeting
from osc_rdma._system.atomics cimport Bell, i64

cdef enum:  # the words of a `LockWord`
    STATE, ARRIVALS, DEPARTURES

cdef enum:  # what an origin wishes of a `Lock` that it leaves to the target
    EXCLUSIVELY = 1
    WITH_HOST_LOCK = 2
    HURRIED = 4

cdef enum:
    TURN = 4  # a writer's share of a queue's length; a reader's is 1, since readers go in side by side


cdef struct Role:
    # How one kind of caller uses a lock word.
    i64 hold       # what it adds to `state` to hold the lock word
    i64 conflicts  # the bits of `state` that count the holders who keep it out
    i64 mark       # what it adds to `state` while it waits
    i64 yields_to  # the bits of `state` that count the waiters whom it queues behind
    i64 ticket     # what it adds to `arrivals`, and later to `departures`


cdef Role reader       # shares a lock word with readers
cdef Role writer       # with nobody
cdef Role host_writer  # with its own kind, but not with readers


cdef struct Messenger:
    # Reaches a lock word that is not mapped. Additions take effect in the order of the calls.
    int (*add)(void *context, int word, i64 value, bint fetches) except -1 nogil
    int (*send)(void *context) except -1 nogil
    int (*finish)(void *context, i64 *seen) except -1 nogil  # waits for the old values, and stores each by its word


cdef struct QueueEntry:
    # A contender's standing at one lock word. A change is noted once it is begun, so it can be undone unanswered.
    const Role *role
    LockWord *mapped  # null: through the messenger
    Bell *bell
    Call *calls       # null unless it is a rank's lock, and mapped
    const Messenger *messenger
    void *context
    Meeting *met     # two, which outlast the contender
    i64 held, marks  # what has been added to `state`
    bint queued      # a departure is owed
    i64[3] seen      # each word as it last was. That of `arrivals` is the ticket


cdef struct Contender:
    # One call's request for its lock words. Zeros are valid for the rest of it, and of its entries.
    QueueEntry *entries
    int count
    bint hurried  # its process holds a lock already
    int turns     # the entries at which it has had its turn
    int awaited   # the entry at which `advance` stopped


cdef bint attempt(Contender *contender) except -1 nogil
cdef bint advance(Contender *contender) except -1 nogil
cdef int leave_queue(QueueEntry *entry, i64 held) except -1 nogil
cdef i64 queue_ahead(const QueueEntry *entry) noexcept nogil
cdef Call *call_for(const QueueEntry *entry) noexcept nogil
cdef bint is_called(const QueueEntry *entry, const Call *call) noexcept nogil
cdef void map_entry(QueueEntry *entry, Control *control, bint is_host_lock) noexcept nogil


cdef inline bint is_free(const QueueEntry *entry) noexcept nogil:
    return not entry.seen[STATE] & entry.role.conflicts
