"""Take several lock words at once, or wait for them fairly while holding none. models/locks.pml is the model of this.

A lock word (`LockWord` in control.pxd) is `state` and two counts of tickets. They change only by fetch-and-add.

Exclusion rests on `state` alone. A caller adds itself to the holders, and holds the lock word if the old value shows no
conflict. Unless that is so at all of them, it takes itself out of all again.

Order rests on tickets, which only advise. A waiter marks `state`, so that newcomers queue too, and draws a ticket from
`arrivals`. It has its turn once `departures` has caught up with the ticket. It departs when it has the lock or gives
up; departing early only lets another waiter try early.

Two rules keep the queues from causing a deadlock:
- All requests list their lock words in one order, and draw a ticket only after their turn at those before.
- A waiter that is kept from a free lock word only by other waiters passes them after a while: see `may_pass`.

A look at a lock word that is not mapped is a round trip. So those far back in a queue look seldom: see `time_to_rest`.
"""

cimport cython
from cpython.ref cimport PyObject
from libc.stdint cimport int32_t

from osc_rdma._core.sync.remote_counters cimport begin_add, finish, layout, offset_of, read, signal
from osc_rdma._system.atomics cimport Bell, now
from osc_rdma._system.wait cimport ANYONE, Waiter, begin, end, pause
from osc_rdma._transports.endpoint cimport Atomic

import contextlib

from mpi4py import MPI

cdef extern from * nogil:
    int leading_zeros "__builtin_clzll"(unsigned long long value)

cdef enum:  # nanoseconds of patience, each ending where `may_pass` begins a second half
    HOLDER_PATIENCE = 3 << 19  # 1.6 ms: the waiters ahead may be waiting for a lock that this process holds
    WRITER_PATIENCE = 3 << 25  # 0.1 s: a `Lock_all` ahead may be waiting for some other rank's lock
    FULL_PATIENCE = 3 << 29    # 1.6 s

cdef enum:  # of a queue's length
    TURN = 4                # a writer's share; a reader's is 1, since readers go in side by side
    LONGEST_REST = 250_000  # nanoseconds for each 1

cdef i64 ARRIVALS = offset_of(&layout().lock.arrivals) - offset_of(&layout().lock)
cdef i64 DEPARTURES = offset_of(&layout().lock.departures) - offset_of(&layout().lock)

# The four counts of `state`. Those of holders have room for every rank. Those of marks may wrap: see `QueueEntry.look`.
cdef i64 READER = 1, WRITER = <i64>1 << 23, READER_MARK = <i64>1 << 46, WRITER_MARK = <i64>1 << 55
cdef i64 READERS = WRITER - READER, WRITERS = READER_MARK - WRITER
cdef i64 READER_MARKS = WRITER_MARK - READER_MARK, WRITER_MARKS = -WRITER_MARK

# The two counts of `arrivals` and `departures`, which are compared modulo 2**32. When the readers' count wraps, it
# carries into the writers' in both words. That looks like a writer who departs with the readers ahead of it.
cdef i64 READER_TICKET = 1, WRITER_TICKET = <i64>1 << 32

reader = Role(READER, WRITERS, READER_MARK, WRITER_MARKS, READER_TICKET)
writer = Role(WRITER, READERS | WRITERS, WRITER_MARK, READER_MARKS | WRITER_MARKS, WRITER_TICKET)
host_writer = Role(WRITER, READERS, WRITER_MARK, READER_MARKS, WRITER_TICKET)


cdef inline int32_t count_of(i64 word, i64 ticket) noexcept:
    return <int32_t>(word if ticket == READER_TICKET else word >> 32)


cdef inline bint may_pass(i64 age, i64 patience) noexcept:
    """Whether to pass a waiter that has stood before a free lock word for `age` nanoseconds.

    The time from each power of two to the next is a round, in whose first half nobody passes. The second halves let
    those go on for whom the waiter may be waiting. The first halves outgrow any hold, so the waiter does not starve.
    """
    if age < patience:
        return False
    cdef int highest_bit = 63 - leading_zeros(age)
    return (age >> (highest_bit - 1)) & 1


cdef inline i64 time_to_rest(i64 waited, i64 ahead_at_first, i64 ahead) noexcept:
    """Nanoseconds until the next look: half of what the queue ahead will take at its pace so far, less the last turn.

    A wait then takes looks by the logarithm of the queue's length. The pace may quicken, and a waiter that is late
    holds up those behind it. So a rest is never more than a quarter of the time that has been waited.
    """
    cdef i64 pace = waited // (max(ahead_at_first - ahead, 0) + TURN)
    return min((ahead - TURN) * min(pace // 2, <i64>LONGEST_REST), waited // 4)


@cython.final
@cython.internal
@cython.freelist(8)
cdef class QueueEntry:
    """A request's standing at one lock word. A change is noted once it is begun, so it can be undone unanswered."""

    cdef RemoteCounters words
    cdef i64 lock_word
    cdef const Role *role
    cdef i64 held, marks  # what has been added to `state`
    cdef bint queued      # a departure is owed
    cdef i64 ticket
    cdef i64 state, departures  # as last seen
    cdef Atomic answer

    cdef int post(self, i64 offset, i64 value) except -1:
        """Add to a word, by the next `send` or round trip."""
        if self.words.mapped:
            return signal(self.words, self.lock_word + offset, value)
        return self.words.endpoint.signal(self.words.remote, self.lock_word + offset, value, False)

    cdef int send(self) except -1:
        return 0 if self.words.mapped else self.words.endpoint.send()

    cdef int keep(self, i64 held, i64 marks) except -1:
        """Leave just this much in `state`."""
        cdef i64 change = (held - self.held) + (marks - self.marks)
        if change:
            self.post(0, change)
        self.held, self.marks = held, marks
        return 0

    cdef int leave_queue(self, i64 held) except -1:
        self.keep(held, 0)
        if self.queued:
            self.post(DEPARTURES, self.role.ticket)
            self.queued = False
        return self.send()

    cdef int join_queue(self) except -1:
        self.keep(0, self.role.mark)
        cdef Atomic drawn = begin_add(self.words, self.lock_word + ARRIVALS, self.role.ticket)
        self.queued = True
        self.look(True)  # in the same round trip
        self.ticket = finish(self.words, drawn)
        return 0

    cdef int look(self, bint at_queue) except -1:
        cdef Atomic departures = None
        if at_queue and self.words.mapped:
            self.departures = read(self.words, self.lock_word + DEPARTURES)
        elif at_queue:
            departures = begin_add(self.words, self.lock_word + DEPARTURES, 0)
        self.state = read(self.words, self.lock_word)
        if departures is not None:
            self.departures = finish(self.words, departures)
        if not self.state & (READER_MARKS if self.role.mark == READER_MARK else WRITER_MARKS):
            self.keep(0, self.marks + self.role.mark)  # the count of marks has wrapped to zero, and hides the queue
        return 0

    cdef bint is_free(self) noexcept:
        return not self.state & self.role.conflicts

    cdef i64 ahead(self, i64 ticket) noexcept:
        """How many of the earlier waiters with this kind of ticket have yet to depart."""
        return max(<int32_t>(count_of(self.ticket, ticket) - count_of(self.departures, ticket)), 0)

    cdef i64 queue_ahead(self) noexcept:
        return TURN * self.ahead(WRITER_TICKET) + self.ahead(READER_TICKET)

    cdef bint is_behind(self, i64 marks, i64 ticket) noexcept:
        """Whether the turn is yet to come after waiters with this kind of mark and ticket."""
        return self.role.yields_to & marks != 0 and self.ahead(ticket) > 0

    cdef bint has_turn(self, LockRequest request) except -1:
        cdef bint behind_writer = self.is_behind(WRITER_MARKS, WRITER_TICKET)
        cdef i64 patience = FULL_PATIENCE
        if not behind_writer and not self.is_behind(READER_MARKS, READER_TICKET):
            return True
        if not self.is_free():
            return False
        # A writer gains nothing by passing a writer, unless that one has stopped: both wait for the same holders.
        if request.hurried and not (behind_writer and self.role == &writer):
            patience = HOLDER_PATIENCE
        elif not behind_writer:
            patience = WRITER_PATIENCE
        return may_pass(self.age_of(WRITER_TICKET if behind_writer else READER_TICKET, request.met), patience)

    cdef i64 age_of(self, i64 ticket, dict met) except -1:
        """How long ago this process first met the first waiter of that kind, in this call or an earlier one."""
        cdef int32_t departed = count_of(self.departures, ticket)
        queue = self.words, self.lock_word, ticket
        cdef tuple meeting = met.get(queue)
        if meeting is None or meeting[0] != departed:
            meeting = met[queue] = departed, now()
        return now() - <i64>meeting[1]

    cdef int wait(self, LockRequest request, bint for_turn) except -1:
        """Wait for the turn; or else until the lock word is free."""
        cdef Waiter waiter
        cdef i64 ahead_at_first = self.queue_ahead(), due
        begin(&waiter, <Bell *>self.words.mapped)
        try:
            while not (self.has_turn(request) if for_turn else self.is_free()):
                waiter.cause = NULL if self.is_free() else <PyObject *>self.words
                waiter.word = self.lock_word + (self.role == &reader)  # an offset is even
                pause(&waiter, self.words.progress, ANYONE)
                if self.words.mapped == NULL and self.queue_ahead() > TURN:
                    due = now()
                    due += time_to_rest(due - waiter.began, ahead_at_first, self.queue_ahead())
                    while now() < due:
                        pause(&waiter, self.words.progress, ANYONE)
                self.look(for_turn)
        finally:
            end(&waiter)
        return 0


@cython.final
@cython.freelist(8)
cdef class LockRequest:
    """One call's request for its lock words.

    `met` is the window's memory of the waiters that it has met. `hurried`: this process holds a lock already.
    """

    def __init__(self, dict met not None, bint hurried):
        self.places, self.met, self.hurried = [], met, hurried

    cdef int add_lock_word(self, RemoteCounters words, i64 lock_word, const Role *role) except -1:
        cdef QueueEntry place = QueueEntry.__new__(QueueEntry)
        place.words, place.lock_word, place.role = words, lock_word, role
        self.places.append(place)
        return 0

    cdef bint attempt(self) except -1:
        """Try all lock words in one overlapped round trip. One who has not queued yet yields to waiters too."""
        cdef QueueEntry place, first = self.places[0]
        cdef bint taken = True
        for place in self.places:
            place.answer = begin_add(place.words, place.lock_word, place.role.hold)
            place.held = place.role.hold
        for place in self.places:
            if place.words is not first.words:  # `finish` sends those, and may spare the target's agent a waking
                place.send()
        for place in self.places:
            place.state = finish(place.words, place.answer)
            if not place.is_free() or (not place.queued and place.state & place.role.yields_to):
                taken = False
        if not taken:
            for place in self.places:
                place.keep(0, place.marks)
                place.send()
        return taken

    cdef int wait(self) except -1:
        """Queue for the lock words, and return with all of them held."""
        cdef QueueEntry place
        cdef bint taken = False
        for place in self.places:
            place.join_queue()
            place.wait(self, True)
        while not taken:
            for place in self.places:
                place.wait(self, False)
            taken = self.attempt()
        for place in self.places:
            place.leave_queue(place.held)
        return 0

    cdef int acquire(self, bint attempted, list unreleased) except -1:
        """Take all lock words, or raise with none."""
        try:
            return self.wait() if attempted or not self.attempt() else 0
        except BaseException:
            with contextlib.suppress(MPI.Exception):  # the first exception names the cause
                self.give_up(unreleased)
            raise

    cdef int give_up(self, list unreleased) except -1:
        """Leave every lock word and queue, even if one fails. An interrupt puts it in `unreleased`, to try again."""
        cdef QueueEntry place
        failure = None
        for place in self.places:
            try:
                place.leave_queue(0)
            except MPI.Exception as error:
                place.held = place.marks = place.queued = 0  # out of reach for good
                failure = failure or error
            except BaseException as error:
                unreleased.append(self)
                failure = error
        if failure is not None:
            raise failure
        return 0
