"""Take several lock words at once, or queue for them fairly while holding none. models/locks.pml is the model of this.

A lock word (`LockWord` in control.pxd) is `state` and two counts of tickets. They change only by fetch-and-add.

Exclusion rests on `state` alone. A caller adds itself to the holders, and holds the lock word if the old value shows no
conflict. Unless that is so at all of them, it takes itself out of all again.

Order rests on tickets, which only advise. A waiter marks `state`, so that newcomers queue too, and draws a ticket from
`arrivals`. It has its turn once `departures` has caught up with the ticket. It departs when it has the lock or gives
up; departing early only lets another waiter try early.

On mapped words, those with two or more writers ahead leave the lock word's cache line alone. Each watches a `Call`, on
a line that its ticket chooses, and a writer that departs calls the next but one. A call only advises too.

Two rules keep the queues from causing a deadlock:
- All contenders list their lock words in one order, and draw a ticket only after their turn at those before.
- A waiter that is kept from a free lock word only by other waiters passes them after a while: see `may_pass`.

Nothing here waits for another contender. On mapped words nothing waits, raises or needs the GIL, so a target's server
can contend in the place of an origin.
"""

from libc.stdint cimport int32_t

from osc_rdma._memory.control cimport CALLS
from osc_rdma._system.atomics cimport exchange, fetch_add, load, now, ring

cdef extern from * nogil:
    int leading_zeros "__builtin_clzll"(unsigned long long value)

cdef enum:  # nanoseconds of patience, each ending where `may_pass` begins a second half
    HOLDER_PATIENCE = 3 << 19  # 1.6 ms: the waiters ahead may be waiting for a lock that this process holds
    WRITER_PATIENCE = 3 << 25  # 0.1 s: a `Lock_all` ahead may be waiting for some other rank's lock
    FULL_PATIENCE = 3 << 29    # 1.6 s

# The four counts of `state`. Those of holders have room for every rank. Those of marks may wrap: see `look`.
cdef i64 READER = 1, WRITER = <i64>1 << 23, READER_MARK = <i64>1 << 46, WRITER_MARK = <i64>1 << 55
cdef i64 READERS = WRITER - READER, WRITERS = READER_MARK - WRITER
cdef i64 READER_MARKS = WRITER_MARK - READER_MARK, WRITER_MARKS = -WRITER_MARK

# The two counts of `arrivals` and `departures`, which are compared modulo 2**32. When the readers' count wraps, it
# carries into the writers' in both words. That looks like a writer who departs with the readers ahead of it.
cdef i64 READER_TICKET = 1, WRITER_TICKET = <i64>1 << 32

reader = Role(READER, WRITERS, READER_MARK, WRITER_MARKS, READER_TICKET)
writer = Role(WRITER, READERS | WRITERS, WRITER_MARK, READER_MARKS | WRITER_MARKS, WRITER_TICKET)
host_writer = Role(WRITER, READERS, WRITER_MARK, READER_MARKS, WRITER_TICKET)


# Reaching the words

cdef void map_entry(QueueEntry *entry, Control *control, bint is_host_lock) noexcept nogil:
    entry.mapped, entry.bell = &control.host_lock if is_host_lock else &control.lock, &control.bell
    entry.calls = NULL if is_host_lock else &control.calls[0]


cdef inline int fetch(QueueEntry *entry, int word, i64 value) except -1 nogil:
    """Add to a word. Its old value is in `seen` after `finish`."""
    if entry.mapped == NULL:
        return entry.messenger.add(entry.context, word, value, True)
    entry.seen[word] = fetch_add(<i64 *>entry.mapped + word, value) if value else load(<i64 *>entry.mapped + word)
    return 0


cdef inline int post(QueueEntry *entry, int word, i64 value) except -1 nogil:
    """Add to a word and wake its waiters, by the next `send` or `finish`."""
    if entry.mapped == NULL:
        return entry.messenger.add(entry.context, word, value, False)
    fetch_add(<i64 *>entry.mapped + word, value)
    ring(entry.bell)
    return 0


cdef int send(QueueEntry *entry) except -1 nogil:
    return 0 if entry.mapped else entry.messenger.send(entry.context)


cdef int finish(QueueEntry *entry) except -1 nogil:
    return 0 if entry.mapped else entry.messenger.finish(entry.context, entry.seen)


# One queue

cdef int keep(QueueEntry *entry, i64 held, i64 marks) except -1 nogil:
    """Leave just this much in `state`."""
    cdef i64 change = (held - entry.held) + (marks - entry.marks)
    if change:
        post(entry, STATE, change)
    entry.held, entry.marks = held, marks
    return 0


cdef int join_queue(QueueEntry *entry) except -1 nogil:
    """A `look` must follow, in the same round trip."""
    keep(entry, 0, entry.role.mark)
    fetch(entry, ARRIVALS, entry.role.ticket)
    entry.queued = True
    return 0


cdef int leave_queue(QueueEntry *entry, i64 held) except -1 nogil:
    keep(entry, held, 0)
    if entry.queued:
        post(entry, DEPARTURES, entry.role.ticket)
        entry.queued = False
        if entry.calls and entry.role == &writer:
            call_next_but_one(entry)
    return send(entry)


cdef int look(QueueEntry *entry, bint at_queue) except -1 nogil:
    if at_queue:
        fetch(entry, DEPARTURES, 0)
    fetch(entry, STATE, 0)
    finish(entry)
    if not entry.seen[STATE] & (READER_MARKS if entry.role.mark == READER_MARK else WRITER_MARKS):
        keep(entry, 0, entry.marks + entry.role.mark)  # the count of marks has wrapped to zero, and hides the queue
    return 0


cdef inline int32_t count_of(i64 word, i64 ticket) noexcept nogil:
    return <int32_t>(word if ticket == READER_TICKET else word >> 32)


cdef inline i64 ahead(const QueueEntry *entry, i64 ticket) noexcept nogil:
    """How many of the earlier waiters with this kind of ticket have yet to depart."""
    return max(<int32_t>(count_of(entry.seen[ARRIVALS], ticket) - count_of(entry.seen[DEPARTURES], ticket)), 0)


cdef i64 queue_ahead(const QueueEntry *entry) noexcept nogil:
    return TURN * ahead(entry, WRITER_TICKET) + ahead(entry, READER_TICKET)


cdef Call *call_for(const QueueEntry *entry) noexcept nogil:
    """Null unless the waiter is far back."""
    if entry.calls == NULL or not entry.queued or ahead(entry, WRITER_TICKET) < 2:
        return NULL
    return &entry.calls[count_of(entry.seen[ARRIVALS], WRITER_TICKET) & (CALLS - 1)]


cdef bint is_called(const QueueEntry *entry, const Call *call) noexcept nogil:
    return load(&call.writers) == count_of(entry.seen[ARRIVALS], WRITER_TICKET)


cdef void call_next_but_one(QueueEntry *entry) noexcept nogil:
    cdef int32_t writers = count_of(load(&entry.mapped.departures) + WRITER_TICKET, WRITER_TICKET)
    if <int32_t>(count_of(load(&entry.mapped.arrivals), WRITER_TICKET) - writers) >= 0:  # or nobody is that far back
        exchange(&entry.calls[writers & (CALLS - 1)].writers, writers)
        ring(&entry.calls[writers & (CALLS - 1)].bell)


cdef inline bint is_behind(const QueueEntry *entry, i64 marks, i64 ticket) noexcept nogil:
    """Whether the turn is yet to come after waiters with this kind of mark and ticket."""
    return entry.role.yields_to & marks != 0 and ahead(entry, ticket) > 0


cdef i64 age_of_first(const QueueEntry *entry, i64 ticket) noexcept nogil:
    """How long ago this process first met the first waiter of that kind, for this contender or an earlier one."""
    cdef int32_t departed = count_of(entry.seen[DEPARTURES], ticket)
    cdef Meeting *meeting = &entry.met[ticket == WRITER_TICKET]
    if not meeting.time or meeting.departed != departed:
        meeting[0] = Meeting(departed, now())
    return now() - meeting.time


cdef inline bint may_pass(i64 age, i64 patience) noexcept nogil:
    """Whether to pass a waiter that has stood before a free lock word for `age` nanoseconds.

    The time from each power of two to the next is a round, in whose first half nobody passes. The second halves let
    those go on for whom the waiter may be waiting. The first halves outgrow any hold, so the waiter does not starve.
    """
    if age < patience:
        return False
    cdef int highest_bit = 63 - leading_zeros(age)
    return (age >> (highest_bit - 1)) & 1


cdef bint has_turn(const QueueEntry *entry, bint hurried) noexcept nogil:
    cdef bint behind_writer = is_behind(entry, WRITER_MARKS, WRITER_TICKET)
    cdef i64 patience = FULL_PATIENCE
    if not behind_writer and not is_behind(entry, READER_MARKS, READER_TICKET):
        return True
    if not is_free(entry):
        return False
    # A writer gains nothing by passing a writer, unless that one has stopped: both wait for the same holders.
    if hurried and not (behind_writer and entry.role == &writer):
        patience = HOLDER_PATIENCE
    elif not behind_writer:
        patience = WRITER_PATIENCE
    return may_pass(age_of_first(entry, WRITER_TICKET if behind_writer else READER_TICKET), patience)


# All of a contender's lock words

cdef bint attempt(Contender *contender) except -1 nogil:
    """Try them all in one overlapped round trip. One who has not queued yet yields to waiters too."""
    cdef QueueEntry *entries = contender.entries
    cdef bint taken = True
    cdef int index
    for index in range(contender.count):
        fetch(&entries[index], STATE, entries[index].role.hold)
        entries[index].held = entries[index].role.hold
    for index in range(1, contender.count):  # `finish` sends the first, and may spare the target's agent a waking
        send(&entries[index])
    for index in range(contender.count):
        entry = &entries[index]
        finish(entry)
        if not is_free(entry) or (not entry.queued and entry.seen[STATE] & entry.role.yields_to):
            taken = False
    for index in range(0 if taken else contender.count):
        keep(&entries[index], 0, entries[index].marks)
        send(&entries[index])
    return taken


cdef inline int first_taken(const Contender *contender) noexcept nogil:
    """The first entry whose lock word was last seen with a holder who keeps us out, or -1."""
    cdef int index
    for index in range(contender.count):
        if not is_free(&contender.entries[index]):
            return index
    return -1


cdef bint advance(Contender *contender) except -1 nogil:
    """After a failed `attempt`: go as far through the queues as is possible now. Return whether all words are held."""
    cdef QueueEntry *entry
    cdef int index
    while contender.turns < contender.count:
        contender.awaited, entry = contender.turns, &contender.entries[contender.turns]
        if not entry.queued:
            join_queue(entry)
        look(entry, True)
        if not has_turn(entry, contender.hurried):
            return False
        contender.turns += 1
    for index in range(contender.count):
        entry = &contender.entries[index]
        if not is_free(entry):
            look(entry, False)
        if not is_free(entry):  # a look at those after it could cost a round trip each
            contender.awaited = index
            return False
    if not attempt(contender):
        contender.awaited = first_taken(contender)
        return False
    for index in range(contender.count):
        leave_queue(&contender.entries[index], contender.entries[index].held)
    return True
